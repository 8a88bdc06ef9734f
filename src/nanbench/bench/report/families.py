"""What a run and its forks say of a failure and its remedies, by fixed rules."""

import json
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from nanbench.bench.config.learning import CURE_MARGIN, LEARNED_SHARE
from nanbench.bench.records import Record
from nanbench.bench.report.grouping import Section, grouped
from nanbench.bench.report.margins import headroom_curve
from nanbench.bench.report.words import variant_title

_SAME_TIME = 10  # updates, within which a failure is not said to have moved
FORK_RULES = (
    f"A run has learned once its held-out loss has gone {LEARNED_SHARE:.0%} of the way from a trivial baseline's to a "
    "healthy full run's. A failure counts if the run had learned, and its control in fp32 stays finite and learned. "
    "Where the reported code fails in fp32 too, the control is `fixed` in fp32.",
    f"A fork cures if it stays finite, has learned, and trails the control by at most {CURE_MARGIN:.0%} of that way. "
    "If it stays finite but does worse, it only hides the NaN. If it fails, it delays the NaN or does nothing: a delay "
    f"must exceed {_SAME_TIME} updates, and that of a restart on other batches. A lower rate that stays finite has "
    "undone the ramp, and is not judged.",
)


class Effect(StrEnum):
    CURES = "cures"
    HIDES = "only hides it"
    DELAYS = "delays it"
    NOTHING = "does nothing"
    UNDOES = "undoes the ramp"


class Change(NamedTuple):
    """How a fork differs from the run that failed. An empty part is the same in both."""

    variant: str = ""
    precision: str = ""
    reshuffled: bool = False
    settings: str = ""

    @classmethod
    def between(cls, failed: Record, fork: Record) -> "Change":
        settings = [
            f"{key}={json.dumps(value)}"
            for key, value in fork.overrides.items()
            if key != "reshuffled" and value != failed.overrides.get(key)
        ]
        return cls(
            fork.variant * (fork.variant != failed.variant),
            fork.precision * (fork.precision != failed.precision),
            fork.config.get("reshuffled", False) != failed.config.get("reshuffled", False),
            ", ".join(settings),
        )

    def title(self, recipe: str) -> str:
        variant = self.variant and variant_title(recipe, self.variant)
        parts = (variant, self.precision, "a restart on other batches" * self.reshuffled, self.settings)
        return ", with ".join(filter(None, parts)) or "unchanged"


UNCHANGED, RESTART, IN_FP32 = Change(), Change(reshuffled=True), Change(precision="fp32")


class Judged(NamedTuple):
    run: Record
    effect: Effect
    delay: int | None = None  # updates by which a fork that failed outlived the first failure

    @property
    def bits(self) -> float | None:
        """What a fork in fp16 had left at its end."""
        curve = headroom_curve(self.run) if self.run.precision == "fp16" and self.delay is None else []
        return curve[-1] if curve else None

    @property
    def is_narrow(self) -> bool:
        return self.effect == Effect.CURES and self.bits is not None and self.bits < 1

    @property
    def rank(self) -> float:
        """Lower is better."""
        return list(Effect).index(self.effect) + 0.5 * self.is_narrow


def last_loss(run: Record) -> float | None:
    return run.held_out.loss if run.held_out else None


def is_healthy(run: Record) -> bool:
    return run.outcome == "finished" and run.has_learned


def _peak_rate(run: Record) -> float:
    stage = run.config.get("pretraining") or run.config
    return run.stress * stage["optimiser"]["learning_rate"] * stage["optimiser"]["rate_factor"]


@dataclass(frozen=True)
class Family:
    parent: Record
    forks: list[Record]

    @cached_property
    def failure(self) -> Record | None:
        """The parent, or else the fork of a healthy parent that merely went on in fp16."""
        plain = (fork for fork in self.forks if (fork.variant, fork.precision) == (self.parent.variant, "fp16"))
        return next((run for run in (self.parent, *plain) if run.outcome == "diverged"), None)

    @cached_property
    def changed(self) -> dict[Change, Record]:
        if (failure := self.failure) is None:
            return {}
        runs = [run for run in (self.parent, *self.forks) if run is not failure]
        return {Change.between(failure, run): run for run in runs}

    @property
    def control(self) -> Record | None:
        plain = self.changed.get(IN_FP32)
        return self.changed.get(Change("fixed", "fp32"), plain) if plain and plain.outcome == "diverged" else plain

    @property
    def objection(self) -> str:
        """Why its failure does not count, or nothing if it does."""
        if self.failure is None:
            return "it did not fail"
        if not self.failure.has_learned:
            return "it had not learned"
        if self.control is None:
            return "it has no control in fp32"
        return "" if is_healthy(self.control) else "its control in fp32 is not healthy either"

    @cached_property
    def judged(self) -> dict[Change, Judged]:
        failure, control = self.failure, self.control
        if self.objection or not (failure and control):
            return {}
        return {change: self._judge(run, failure, control) for change, run in self.changed.items()}

    def _judge(self, fork: Record, failure: Record, control: Record) -> Judged:
        if fork.outcome == "diverged":
            restart, delay = self.changed.get(RESTART, fork), fork.updates - failure.updates
            by_chance = (
                restart.updates - failure.updates if restart is not fork and restart.outcome == "diverged" else 0
            )
            return Judged(fork, Effect.DELAYS if delay > max(_SAME_TIME, by_chance) else Effect.NOTHING, delay)
        if failure.is_ramp and _peak_rate(fork) < _peak_rate(failure):
            return Judged(fork, Effect.UNDOES)
        span, own, wanted = control.span, last_loss(fork), last_loss(control)
        assert span and wanted is not None
        keeps_up = own is not None and own <= wanted + CURE_MARGIN * (span.baseline - span.healthy)
        return Judged(fork, Effect.CURES if keeps_up and is_healthy(fork) else Effect.HIDES)


@dataclass(frozen=True)
class Study:
    """Families whose parents differ only in their seed."""

    families: list[Family]

    @property
    def first(self) -> Record:
        return self.families[0].parent

    @property
    def failures(self) -> list[Record]:
        return [family.failure for family in self.families if family.failure]

    @property
    def counted(self) -> list[Family]:
        return [family for family in self.families if not family.objection]

    @cached_property
    def remedies(self) -> dict[Change, list[Judged]]:
        """Over the failures that count. The surest cures come first, and the unchanged fork last."""
        found = grouped((each for family in self.counted for each in family.judged.items()), lambda each: each[0])
        judged = {change: [each for _, each in some] for change, some in found.items()}

        def rank(change: Change) -> tuple[bool, float, Change]:
            places = [each.rank for each in judged[change]]
            return change == UNCHANGED, sum(places) / len(places), change

        return {change: judged[change] for change in sorted(judged, key=rank)}

    @property
    def cures(self) -> list[Change]:
        """Those that cured every failure that counts. A variant in another precision is left out if that alone does."""
        sure = [
            change
            for change, some in self.remedies.items()
            if sum(each.effect == Effect.CURES for each in some) == len(self.counted)
        ]
        return [change for change in sure if not (change.variant and change._replace(variant="") in sure)]


def studies(section: Section) -> list[Study]:
    """Of every ramp, and of every run that has forks."""
    forks = grouped(section.records, lambda run: run.parent and run.parent.key)
    return [
        Study([Family(run, forks.get(run.key, [])) for run in parents])
        for row in section.rows
        for runs in row.runs.values()
        if (parents := [run for run in runs if run.is_ramp or run.key in forks])
    ]
