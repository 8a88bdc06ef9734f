"""A sweep that is climbed rung by rung, so that its runs are planned only as they are needed."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nanbench.bench.analysis.sweeps import DECIDING, hard_stress
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.records import Record


class Needs(NamedTuple):
    """Each run is named by the path of its record."""

    runs: list[str]  # as far as is known
    awaited: list[str]  # which decide what follows


@dataclass
class Rung:
    """These are the runs at one peak rate."""

    deciding: list[str] = field(default_factory=list)  # of the sweep, as reported in fp32
    others: list[str] = field(default_factory=list)  # of the sweep, made only beside the hard workload
    hard: list[str] = field(default_factory=list)


@dataclass
class Ladder:
    """It is climbed while fp32 trains well. The last such rung is the hard workload."""

    nominal: list[str] = field(default_factory=list)
    rungs: dict[float, Rung] = field(default_factory=lambda: defaultdict(Rung))

    def add(self, spec: RunSpec, paths: list[str], *, is_sweep: bool) -> None:
        if not is_sweep:
            self.rungs[spec.stress].hard += paths
        elif spec.stress == 1:
            self.nominal += paths
        elif (spec.variant, spec.precision) == DECIDING:
            self.rungs[spec.stress].deciding += paths
        else:
            self.rungs[spec.stress].others += paths

    def needs(self) -> Needs:
        runs = list(self.nominal)
        hard = None
        for stress, rung in sorted(self.rungs.items()):
            runs += rung.deciding
            awaited = [path for path in runs if not Path(path).exists()]
            if awaited:
                return Needs(runs, awaited)
            hard = hard_stress([Record.read(Path(path)) for path in runs])
            if hard != stress:
                break
        return Needs(runs + (self._around(hard) if hard else []), [])

    def at_most(self) -> list[str]:
        needs = self.needs()
        if not needs.awaited:
            return needs.runs
        climbed = [run for rung in self.rungs.values() for run in rung.deciding]
        return self.nominal + climbed + max(map(self._around, self.rungs), key=len)

    def _around(self, hard: float) -> list[str]:
        stresses = sorted(self.rungs)
        place = stresses.index(hard)
        neighbours = [stress for stress in stresses[max(0, place - 1) : place + 2] if stress != hard]
        return self.rungs[hard].hard + [run for stress in neighbours for run in self.rungs[stress].others]
