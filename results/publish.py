"""Copies a workflow's records here, and regenerates every published table and figure from what is here."""

import argparse
import math
import re
import shutil
from pathlib import Path

from nanbench.records import PRECISIONS
from nanbench.report.formats import markdown_table
from nanbench.report.grouping import grouped
from nanbench.report.reading import Record, read_records
from nanbench.report.tables import FP16_LIMIT
from nanbench.report.writing import write_report
from nanbench.scoring.wer import WordErrors

RESULTS = Path(__file__).parent
RECIPES = ("avec_ao", "avec_vo", "avec_av", "speech2c", "voicebox", "w2v2_conformer", "mirgan", "espnet_conformer")
# The logit above which a sigmoid rounds to 1 in fp16.
FP16_SATURATION = math.log(2**12)


def wer(run: Record, condition: str = "clean") -> str:
    score = next((score for score in run.scores if (score.split, score.condition) == ("test", condition)), None)
    if score is None:
        return ""
    errors = WordErrors.from_tally(score.tally)
    return "{:.1f} ({:.1f}–{:.1f})".format(errors.wer, *errors.interval())


def first_failure(runs: list[Record]) -> Record | None:
    """The rule of every verdict: the lowest stress at which `reported` diverged in fp16."""
    failed = [run for run in runs if (run.variant, run.precision, run.outcome) == ("reported", "fp16", "diverged")]
    return min(failed, key=lambda run: (run.stress, run.updates), default=None)


def verdict(runs: list[Record]) -> str:
    if (failure := first_failure(runs)) is None:
        return "not reproduced"
    return "reproduced at the nominal rate" if failure.stress == 1 else f"reproduced under stress (×{failure.stress:g})"


def margin(run: Record) -> str:
    if logit := run.peaks.get("discriminator_logit"):
        return f"logit {logit:.3g} of {FP16_SATURATION:.3g}"
    name, peak = max(
        ((name, peak) for name, peak in run.peaks.items() if "perplexity" not in name), key=lambda at: at[1]
    )
    return f"{name.replace('_', ' ')} {peak:,.0f} ({math.log2(FP16_LIMIT / peak):.1f} bits)"


def setting(runs: list[Record]) -> str:
    train, test = runs[0].data.splits.train, runs[0].data.splits.test
    hardware, seeds = sorted({run.hardware for run in runs}), sorted({run.seed for run in runs})
    return (
        f"GRID speaker 1 ({train.utterances} training and {test.utterances} test clips), `tiny` sizes, "
        f"seed {', '.join(map(str, seeds))}, on a CPU ({'; '.join(hardware)}) with emulated half precision."
    )


def is_full(run: Record) -> bool:
    return run.budget == run.full_budget and run.stress == 1


def recipe_block(runs: list[Record]) -> str:
    def order(run: Record) -> tuple[object, ...]:
        return (
            run.size,
            -run.budget,
            run.stress,
            run.variant != "reported",
            run.variant,
            PRECISIONS.index(run.precision),
        )

    lines = [["variant", "precision", "stress", "updates", "outcome", "WER, %", "nearest to fp16's limit"]]
    for run in sorted(runs, key=order):
        variant = run.variant if run.size == "tiny" else f"{run.variant} ({run.size})"
        cause = f": {run.diagnosis.op or run.diagnosis.phase} in {run.diagnosis.module}" if run.diagnosis else ""
        ending = [run.outcome + cause, wer(run) if is_full(run) else "", "" if cause else margin(run)]
        lines.append([variant, run.precision, f"{run.stress:g}", f"{run.updates} of {run.budget}", *ending])
    note = "WER is shown for full budgets, with its 95% interval."
    return f"**NaN in fp16: {verdict(runs)}.**\n\n{setting(runs)} {note}\n\n{markdown_table(lines)}"


def headline(by_recipe: dict[str, list[Record]]) -> str:
    lines = [["recipe", "NaN in fp16, as reported", "born in", "with the fix", "WER, %", "in babble at -5 dB"]]
    for name in RECIPES:
        runs = [run for run in by_recipe[name] if run.size == "tiny"]
        best = next(run for run in runs if is_full(run) and (run.variant, run.precision) == ("fixed", "fp32"))
        born = fixed = ""
        if (failure := first_failure(runs)) and failure.diagnosis:
            born = f"{failure.diagnosis.op}, {failure.diagnosis.phase} pass"
            twins = [
                run for run in runs if (run.variant, run.precision, run.stress) == ("fixed", "fp16", failure.stress)
            ]
            fixed = max(twins, key=lambda run: run.budget).outcome
        found = verdict(runs) if failure or name not in ("avec_vo", "espnet_conformer") else "none reported, none seen"
        lines.append([name, found, born, fixed, wer(best), wer(best, "babble -5 dB")])
    return f"{markdown_table(lines)}\n{setting([run for runs in by_recipe.values() for run in runs])}\n"


def pages() -> dict[Path, str]:
    """Each page, with the text between its two `figures` comments written afresh."""
    records = [record for record in read_records([RESULTS / "records"]) if record.corpus == "grid"]
    by_recipe = grouped(records, lambda record: record.recipe)
    blocks = {RESULTS.parent / "recipes" / name / "README.md": recipe_block(by_recipe[name]) for name in RECIPES}
    blocks[RESULTS.parent / "README.md"] = headline(by_recipe)
    between = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
    return {path: between.sub(lambda _, block=block: block, path.read_text()) for path, block in blocks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", type=Path, help="folders of one corpus's cells, such as out/cells/grid")
    for folder in parser.parse_args().corpora:
        for record in folder.glob("*/*/record.json"):
            target = RESULTS / "records" / folder.name / record.parents[1].name / f"{record.parent.name}.json"
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(record, target)
    write_report(read_records([RESULTS / "records"]), RESULTS / "tables")
    for path, text in pages().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
