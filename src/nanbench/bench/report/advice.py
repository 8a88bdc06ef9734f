"""Which precision and variant of a recipe to use, by a fixed rule."""

from typing import NamedTuple

from nanbench.bench.report.verdicts import ENOUGH_SEEDS, PREVENTS, TOO_FEW, WORSE, Trial, Verdict, failures

ADVICE_RULE = (
    "The advice is the first choice that holds, in the order fp16, bf16, fp32, and in each `reported` before `fixed`. "
    f"A choice holds if it prevents the NaN (if there was none: if it has {ENOUGH_SEEDS} seeds), if none of its runs "
    "diverged at that stress or a lower one, and if its WER is not shown to be worse than in fp32."
)
_CHOICES = [(variant, precision) for precision in ("fp16", "bf16", "fp32") for variant in ("reported", "fixed")]


class Advice(NamedTuple):
    text: str
    choice: tuple[str, str] | None = None  # a variant and a precision


def _holds(verdict: Verdict, judged: Trial, variant: str, precision: str) -> bool:
    runs = judged.runs(variant, precision)
    shown = judged.judgement(runs) == PREVENTS if verdict.failing else len(runs) >= ENOUGH_SEEDS
    lost = any(failures(trial.runs(variant, precision)) for trial in verdict.trials if trial.stress <= judged.stress)
    return shown and not lost and verdict.wer_cost(variant, precision).finding != WORSE


def advice(verdict: Verdict) -> Advice:
    if (judged := verdict.decisive) is None:
        return Advice(TOO_FEW)
    if choice := next((choice for choice in _CHOICES if _holds(verdict, judged, *choice)), None):
        return Advice(" in ".join(choice), choice)
    return Advice("nothing is shown to hold" if len(judged.reported) >= ENOUGH_SEEDS else TOO_FEW)
