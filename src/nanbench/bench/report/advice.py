"""Which precision and variant of a recipe to use, by a fixed rule."""

from typing import NamedTuple

from nanbench.bench.report.verdicts import ENOUGH_SEEDS, TOO_FEW, Difference, Judgement, Trial, Verdict, failures

ADVICE_RULE = (
    "The advice is the first choice that holds, in the order fp16, bf16, fp32, and in each `reported` before `fixed`. "
    f"A choice holds if it prevents the NaN (if there was none: if it has {ENOUGH_SEEDS} seeds and learns), if none "
    "of its runs diverged at that stress or a lower one, and if its WER is not shown to be worse than in fp32."
)
_CHOICES = [(variant, precision) for precision in ("fp16", "bf16", "fp32") for variant in ("reported", "fixed")]


class Advice(NamedTuple):
    choice: tuple[str, str] | None  # a variant and a precision
    has_enough_runs: bool

    def __str__(self) -> str:
        if self.choice:
            return " in ".join(self.choice)
        return "nothing is shown to hold" if self.has_enough_runs else TOO_FEW


def _holds(verdict: Verdict, judged: Trial, variant: str, precision: str) -> bool:
    runs = judged.runs(variant, precision)
    if verdict.failing:
        shown = verdict.judgement(runs) == Judgement.PREVENTS
    else:
        shown = len(runs) >= ENOUGH_SEEDS and verdict.learns(runs)
    lost = any(failures(trial.runs(variant, precision)) for trial in verdict.trials if trial.stress <= judged.stress)
    return shown and not lost and verdict.wer_cost(variant, precision).finding != Difference.WORSE


def advice(verdict: Verdict) -> Advice:
    if (judged := verdict.decisive) is None:
        return Advice(None, False)
    choice = next((choice for choice in _CHOICES if _holds(verdict, judged, *choice)), None)
    return Advice(choice, len(judged.reported) >= ENOUGH_SEEDS)
