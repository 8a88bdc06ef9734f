"""What one recipe's records say, by fixed rules."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nanbench.bench.report.grouping import Row, Section, grouped
from nanbench.bench.report.margins import Margin, tightest
from nanbench.bench.report.reading import Record
from nanbench.bench.report.statistics import ratio_interval, wer_over_seeds, wilson_interval
from nanbench.bench.report.tables import timed_alone

ENOUGH_SEEDS = 4  # the fewest at which the intervals of "all diverged" and "none did" part
RULES = (
    "A failure is reproduced at the lowest stress at which a `reported` run diverged in fp16. That alone "
    "does not make its cause the reported one: compare where it was born with the recipe's page.",
    "Remedies are judged at the stress where `reported` fails most surely (the highest lower bound of its interval; "
    "the lowest such stress), with the same budget and settings.",
    "A remedy prevents the NaN if its 95% Wilson interval lies wholly below that of `reported`, which takes "
    f"{ENOUGH_SEEDS} seeds. Otherwise it still fails if any of its runs diverged, and is undecided if none did. "
    "Where `fixed` and another precision each still fail, the two are also judged together. "
    "Stress raises the rate, so it favours any remedy that lowers the rate again.",
    "Speed is `fixed` over `reported`, from runs that were timed alone, with Welch's 95% interval: in fp16 on a GPU, "
    "and in fp32 on a CPU. A WER is held beside that of `reported` in fp32 (failing that, of `fixed`), at the full "
    "budget. Where an interval holds 1, or two overlap, no difference is shown.",
)
PREVENTS, STILL_FAILS, UNDECIDED = "prevents it", "still fails", "undecided"
NOT_MEASURED, TOO_FEW, WORSE = "not measured", "too few runs to tell", "worse"


def failures(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.outcome == "diverged"]


def incidence_interval(runs: list[Record]) -> tuple[float, float]:
    return wilson_interval(len(failures(runs)), len(runs))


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


def wer_text(runs: list[Record]) -> str:
    errors = [found for run in runs if (found := run.errors())]
    return "{:.1f} ({:.1f}–{:.1f})".format(*wer_over_seeds(errors)) if errors else ""


@dataclass(frozen=True)
class WerCost:
    finding: str
    figures: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.finding, self.figures)))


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

    def judgement(self, runs: list[Record]) -> str:
        if runs and incidence_interval(runs)[1] < incidence_interval(self.reported)[0]:
            return PREVENTS
        return STILL_FAILS if failures(runs) else UNDECIDED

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
    def reproduced(self) -> str:
        if not (tried := self.tried):
            return "not run in fp16"
        if not (failed := [trial.stress for trial in tried if failures(trial.reported)]):
            return "not reproduced" + (f" up to ×{tried[-1].stress:g}" if tried[-1].stress != 1 else "")
        return "reproduced at the nominal rate" if failed[0] == 1 else f"reproduced under stress (×{failed[0]:g})"

    @property
    def margin(self) -> Margin | None:
        """Of the `reported` runs that survived in fp16 at the nominal rate."""
        runs = [run for trial in self.tried if trial.stress == 1 for run in trial.reported]
        return min(filter(None, (tightest(run.peaks) for run in runs if run.outcome != "diverged")), default=None)

    @cached_property
    def remedies(self) -> dict[str, dict[str, list[Record]]]:
        """By judgement, then by name. Another precision counts as a remedy."""
        judged: dict[str, dict[str, list[Record]]] = {PREVENTS: {}, STILL_FAILS: {}, UNDECIDED: {}}
        if (trial := self.failing) is None:
            return judged
        tried = {row.first.variant: trial.runs(row.first.variant, "fp16") for row in trial.rows}
        tried |= {precision: trial.runs("reported", precision) for precision in ("bf16", "fp32")}
        for precision in ("bf16", "fp32"):
            if all(trial.judgement(tried.get(name, [])) == STILL_FAILS for name in ("fixed", precision)):
                tried[f"fixed in {precision}"] = trial.runs("fixed", precision)
        for name, runs in tried.items():
            if runs and name != "reported":
                judged[trial.judgement(runs)][name] = runs
        return judged

    def full_runs(self, variant: str, precision: str) -> list[Record]:
        trials = [trial for trial in self.trials if trial.rows[0].first.is_full and not trial.setting[1]]
        return max((trial.runs(variant, precision) for trial in trials), key=len, default=[])

    @cached_property
    def speed_cost(self) -> str:
        for trial in self.trials:
            precision = "fp32" if trial.rows[0].first.on_cpu else "fp16"
            sides = [timed_alone(trial.runs(name, precision)) for name in ("fixed", "reported")]
            if trial.stress == 1 and min(map(len, sides)) > 1:
                ratio, low, high = ratio_interval(
                    *([run.audio_seconds_per_second or 0 for run in side] for side in sides)
                )
                finding = "no difference shown" if low <= 1 <= high else "slower" if ratio < 1 else "faster"
                return f"{finding}, ×{ratio:.2f} ({low:.2f}–{high:.2f}) in {precision}"
        return NOT_MEASURED

    def wer_cost(self, variant: str, precision: str) -> WerCost:
        half = self.full_runs(variant, precision)
        full = self.full_runs("reported", "fp32") or self.full_runs("fixed", "fp32")
        errors = [[found for run in runs if (found := run.errors())] for runs in (half, full)]
        if not all(errors):
            return WerCost("diverged at the full budget" if half and failures(half) == half else NOT_MEASURED)
        (_, half_low, half_high), (_, full_low, full_high) = map(wer_over_seeds, errors)
        finding = WORSE if half_low > full_high else "better" if half_high < full_low else "no difference shown"
        return WerCost(finding, f"{wer_text(half)} beside {wer_text(full)} for {full[0].variant} in fp32")


def verdicts(section: Section) -> list[Verdict]:
    found = []
    for recipe, rows in grouped(section.rows, lambda row: row.first.recipe).items():
        trials = grouped(rows, lambda row: (row.first.stress, row.first.budget, row.overrides))
        found.append(Verdict(recipe, [Trial(key[0], trials[key]) for key in sorted(trials)]))
    return found
