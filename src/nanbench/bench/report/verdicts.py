"""What one recipe's runs from scratch say, by fixed rules."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from nanbench.bench.records import Record
from nanbench.bench.report.grouping import Row, Section, grouped
from nanbench.bench.report.margins import Margin, tightest
from nanbench.bench.report.statistics import comparable_errors, wer_over_seeds, wilson_interval

ENOUGH_SEEDS = 4  # the fewest at which the intervals of "all diverged" and "none did" part
RULES = (
    "A failure is reproduced at the lowest stress at which a `reported` run diverged in fp16. That alone "
    "does not make its cause the reported one: compare where it was born with the recipe's page.",
    "Remedies are judged at the stress where `reported` fails most surely (the highest lower bound of its interval; "
    "the lowest such stress), with the same budget and settings.",
    "A remedy prevents the NaN if its 95% Wilson interval lies wholly below that of `reported`, which takes "
    f"{ENOUGH_SEEDS} seeds, and if it is shown to learn: in those runs, or at the nominal rate in a full one. Without "
    "that it only stays finite. Otherwise it still fails if any of its runs diverged, and is undecided if none did. "
    "Where `fixed` and another precision each still fail, the two are also judged together. "
    "Stress raises the rate, so it favours any remedy that lowers the rate again.",
    "A WER is held beside that of `reported` in fp32 (failing that, of `fixed`), at the full budget. Where two "
    "intervals overlap, no difference is shown.",
)
TOO_FEW = "too few runs to tell"


class Judgement(StrEnum):
    PREVENTS = "prevents it"
    FINITE = "stays finite, not shown to learn"
    STILL_FAILS = "still fails"
    UNDECIDED = "undecided"


class Difference(StrEnum):
    NOT_MEASURED = "not measured"
    DIVERGED = "diverged at the full budget"
    WORSE = "worse"
    BETTER = "better"
    NONE_SHOWN = "no difference shown"


def failures(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.outcome == "diverged"]


def incidence_interval(runs: list[Record]) -> tuple[float, float]:
    return wilson_interval(len(failures(runs)), len(runs))


def incidence_text(runs: list[Record]) -> str:
    return "{} ({:.0f}–{:.0f})".format(count_text(runs, stalls=False), *incidence_interval(runs))


def count_text(runs: list[Record], *, stalls: bool = True) -> str:
    stalled = sum(run.outcome == "stalled" for run in runs) if stalls else 0
    return f"{len(failures(runs))}/{len(runs)}" + (f", {stalled} stalled" if stalled else "")


def cause_text(runs: list[Record]) -> str:
    """The commonest birth of the non-finite value. Layers of a stack count as one."""
    causes = Counter(
        f"{cause.op} in {place} ({cause.phase})" if cause.op else f"the {cause.phase} of {place}"
        for run in runs
        if (cause := run.diagnosis) and cause.phase
        for place in [re.sub(r"(?<=\.)\d+\b", "N", cause.module or "the top level")]
    )
    if not causes:
        return ""
    text, count = min(causes.items(), key=lambda item: (-item[1], item[0]))
    return text if count == len(failures(runs)) else f"{text}, in {count} of {len(failures(runs))}"


def wer_text(runs: list[Record], beside: Sequence[Record] = ()) -> str:
    """It names the reading where that is not each run's own first."""
    reading, errors = comparable_errors(runs, beside)
    is_usual = all(next(iter(run.readings), reading) == reading for run in (*runs, *beside))
    return (
        "{:.1f} ({:.1f}–{:.1f})".format(*wer_over_seeds(errors)) + ("" if is_usual else f" {reading}") if errors else ""
    )


@dataclass(frozen=True)
class WerCost:
    finding: Difference
    half: list[Record]
    full: list[Record]

    def __str__(self) -> str:
        if self.finding in (Difference.NOT_MEASURED, Difference.DIVERGED):
            return self.finding
        figures = f"{wer_text(self.half, self.full)} beside {wer_text(self.full, self.half)}"
        return f"{self.finding}, {figures} for {self.full[0].variant} in fp32"


@dataclass(frozen=True)
class Reproduction:
    lowest_failing: float | None  # stress
    highest_tried: float | None

    def __str__(self) -> str:
        if self.highest_tried is None:
            return "not run in fp16"
        if (stress := self.lowest_failing) is None:
            return "not reproduced" + (f" up to ×{self.highest_tried:g}" if self.highest_tried != 1 else "")
        return "reproduced at the nominal rate" if stress == 1 else f"reproduced under stress (×{stress:g})"


@dataclass(frozen=True)
class Trial:
    """Runs at one stress and budget, with the same overrides: so they differ in variant, precision and seed alone."""

    stress: float
    rows: list[Row]

    def runs(self, variant: str, precision: str) -> list[Record]:
        """If the recipe's file changed between runs, those of its commoner version."""
        return max(
            (row.runs.get(precision, []) for row in self.rows if row.first.variant == variant), key=len, default=[]
        )

    @property
    def reported(self) -> list[Record]:
        return self.runs("reported", "fp16")

    @property
    def setting(self) -> tuple[int, str]:
        return self.rows[0].first.budget, self.rows[0].overrides


@dataclass(frozen=True)
class Verdict:
    recipe: str
    trials: list[Trial]  # by stress

    @cached_property
    def tried(self) -> list[Trial]:
        """Those that have `reported` in fp16."""
        return [trial for trial in self.trials if trial.reported]

    @cached_property
    def nominal(self) -> Trial | None:
        """The trial at the recipe's own rate that has the most runs of `reported` in fp16."""
        trials = [trial for trial in self.tried if trial.stress == 1]
        return max(trials, key=lambda trial: len(trial.reported), default=None)

    @cached_property
    def failing(self) -> Trial | None:
        """Where the remedies are judged."""
        trials = [trial for trial in self.tried if failures(trial.reported)]
        return max(trials, key=lambda trial: incidence_interval(trial.reported)[0], default=None)

    @property
    def decisive(self) -> Trial | None:
        """The trial on which the verdict rests."""
        return self.failing or self.nominal

    @property
    def ladder(self) -> list[Trial]:
        return [trial for trial in self.tried if self.decisive and trial.setting == self.decisive.setting]

    @property
    def reproduced(self) -> Reproduction:
        failed = [trial.stress for trial in self.tried if failures(trial.reported)]
        return Reproduction(min(failed, default=None), max((trial.stress for trial in self.tried), default=None))

    @property
    def margin(self) -> Margin | None:
        """Of the `reported` runs that survived in fp16 at the nominal rate."""
        runs = [run for trial in self.tried if trial.stress == 1 for run in trial.reported]
        return min(filter(None, (tightest(run) for run in runs if run.outcome != "diverged")), default=None)

    def learns(self, runs: list[Record]) -> bool:
        """Runs at the nominal rate may be too short to show it themselves."""
        full = self.full_runs(runs[0].variant, runs[0].precision) if runs[0].stress == 1 else []
        finite = [run for run in full or runs if run.outcome != "diverged"]
        return bool(finite) and all(run.has_learned for run in finite)

    def judgement(self, runs: list[Record]) -> Judgement:
        if runs and self.failing and incidence_interval(runs)[1] < incidence_interval(self.failing.reported)[0]:
            return Judgement.PREVENTS if self.learns(runs) else Judgement.FINITE
        return Judgement.STILL_FAILS if failures(runs) else Judgement.UNDECIDED

    @cached_property
    def remedies(self) -> dict[Judgement, dict[str, list[Record]]]:
        """By judgement, then by name. Another precision counts as a remedy."""
        judged: dict[Judgement, dict[str, list[Record]]] = {kind: {} for kind in Judgement}
        if (trial := self.failing) is None:
            return judged
        tried = {row.first.variant: trial.runs(row.first.variant, "fp16") for row in trial.rows}
        tried |= {precision: trial.runs("reported", precision) for precision in ("bf16", "fp32")}
        for precision in ("bf16", "fp32"):
            if all(self.judgement(tried.get(name, [])) == Judgement.STILL_FAILS for name in ("fixed", precision)):
                tried[f"fixed in {precision}"] = trial.runs("fixed", precision)
        for name, runs in tried.items():
            if runs and name != "reported":
                judged[self.judgement(runs)][name] = runs
        return judged

    def full_runs(self, variant: str, precision: str) -> list[Record]:
        trials = [trial for trial in self.trials if trial.rows[0].first.is_full and not trial.setting[1]]
        return max((trial.runs(variant, precision) for trial in trials), key=len, default=[])

    def wer_cost(self, variant: str, precision: str) -> WerCost:
        half = self.full_runs(variant, precision)
        full = self.full_runs("reported", "fp32") or self.full_runs("fixed", "fp32")
        errors = comparable_errors(half, full)[1], comparable_errors(full, half)[1]
        if not all(errors):
            return WerCost(
                Difference.DIVERGED if half and failures(half) == half else Difference.NOT_MEASURED, half, full
            )
        (_, half_low, half_high), (_, full_low, full_high) = map(wer_over_seeds, errors)
        if half_low > full_high:
            return WerCost(Difference.WORSE, half, full)
        return WerCost(Difference.BETTER if half_high < full_low else Difference.NONE_SHOWN, half, full)


def verdicts(section: Section) -> list[Verdict]:
    found, from_scratch = [], [row for row in section.rows if not (row.first.parent or row.first.is_ramp)]
    for recipe, rows in grouped(from_scratch, lambda row: row.first.recipe).items():
        trials = grouped(rows, lambda row: (row.first.stress, row.first.budget, row.overrides))
        found.append(Verdict(recipe, [Trial(key[0], trials[key]) for key in sorted(trials)]))
    return found
