"""Which precision and variant of a recipe to use, by a fixed rule."""

from itertools import product

from nanbench.report.verdicts import PREVENTS, TOO_FEW, WORSE, Verdict, failures

ADVICE_RULE = (
    "The advice is the first choice that holds, in the order fp16, bf16, fp32, and in each `reported` before `fixed`. "
    "A choice holds if it prevents the NaN (if there was none: if it has four seeds), if none of its runs diverged at "
    "that stress or a lower one, and if its WER is not shown to be worse than in fp32."
)
_ENOUGH_SEEDS = 4


def _holds(verdict: Verdict, variant: str, precision: str) -> bool:
    if (judged := verdict.decisive) is None:
        return False
    runs = judged.runs(variant, precision)
    shown = judged.judgement(runs) == PREVENTS if verdict.failing else len(runs) >= _ENOUGH_SEEDS
    lost = any(failures(trial.runs(variant, precision)) for trial in verdict.trials if trial.stress <= judged.stress)
    return shown and not lost and not verdict.wer_cost(variant, precision).startswith(WORSE)


def advice(verdict: Verdict) -> tuple[str, str] | None:
    """A variant and a precision."""
    choices = ((variant, precision) for precision, variant in product(("fp16", "bf16", "fp32"), ("reported", "fixed")))
    return next((choice for choice in choices if _holds(verdict, *choice)), None)


def advice_text(verdict: Verdict) -> str:
    if choice := advice(verdict):
        return " in ".join(choice)
    judged = verdict.decisive
    return "nothing is shown to hold" if judged and len(judged.reported) >= _ENOUGH_SEEDS else TOO_FEW
