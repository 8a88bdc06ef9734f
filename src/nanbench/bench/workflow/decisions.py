"""The runs whose need is known only once others have ended. Each run is named by the path of its record."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nanbench.bench.analysis.outcomes import Outcome, mostly
from nanbench.bench.analysis.sweeps import hard_stress
from nanbench.bench.config.forking import is_worth_forking
from nanbench.bench.records import Record


class Needs(NamedTuple):
    runs: list[str]  # as far as is known
    awaited: list[str]  # which decide what follows


def _unfinished(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


def _read(paths: list[str]) -> list[Record]:
    return [Record.read(Path(path)) for path in paths]


@dataclass
class Ramp:
    """It is forked only if it fails after it has learned."""

    run: str
    forks: list[str] = field(default_factory=list)

    def needs(self) -> Needs:
        if _unfinished([self.run]):
            return Needs([], [self.run])
        return Needs(self.forks if is_worth_forking(*_read([self.run])) else [], [])

    def at_most(self) -> list[str]:
        return self.forks


@dataclass
class Rung:
    reported: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)
    hard: list[str] = field(default_factory=list)


@dataclass
class Ladder:
    """A sweep is climbed until most reported runs turn NaN. If a remedy trains there, that is the hard workload."""

    rungs: dict[float, Rung] = field(default_factory=lambda: defaultdict(Rung))

    def needs(self) -> Needs:
        runs: list[str] = []
        for _, rung in sorted(self.rungs.items()):
            runs += rung.reported
            if awaited := _unfinished(rung.reported):
                return Needs(runs, awaited)
            if mostly(Outcome.NAN, _read(rung.reported)):
                awaited = _unfinished(rung.remedies)
                is_hard = not awaited and hard_stress(_read(rung.reported + rung.remedies))
                return Needs(runs + rung.remedies + (rung.hard if is_hard else []), awaited)
        return Needs(runs, [])

    def at_most(self) -> list[str]:
        if not (needs := self.needs()).awaited:
            return needs.runs
        top = self.rungs[max(self.rungs)]
        return [run for rung in self.rungs.values() for run in rung.reported] + top.remedies + top.hard
