"""The main result: for each system that fails as reported, where it fails and what its fix did."""

from collections.abc import Iterator, Sequence
from statistics import median

from nanbench.bench.analysis.grouping import Row, Section
from nanbench.bench.analysis.outcomes import Outcome, mostly, outcome_of, outcomes
from nanbench.bench.analysis.statistics import wers
from nanbench.bench.records import Record
from nanbench.bench.report.table import Line, Table
from nanbench.bench.report.tables import entry, main_and_side_rows
from nanbench.bench.report.words import origins, recipe_title, row_text, variant_title

TITLE = "What fails, and what fixes it"
_HEADER = [
    "system",
    "in fp16",
    "the NaN first appears in",
    "the fix",
    "with the fix, in fp16",
    "without it, in bf16",
    "without it, in fp32",
]


def ending(runs: Sequence[Record]) -> str:
    """Says how these runs ended, such as "NaN in 1 of 5; trained in 4 of 5, to 20% WER"."""
    if not runs:
        return "not run"
    counts = outcomes(runs)
    text = "; ".join(f"{each.word} in {counts[each]} of {len(runs)}" for each in Outcome if counts[each])
    trained = wers([run for run in runs if outcome_of(run) is Outcome.TRAINED])
    if trained:
        text += f", to {median(trained):.0f}% WER"
    return text


def findings_table(section: Section) -> Table:
    rows, _ = main_and_side_rows(section)
    failing = [row for row in rows if mostly(Outcome.NAN, row.at("reported", "fp16"))]
    legend = "A WER is the median of the runs that trained."
    return Table.of_rows(TITLE, _HEADER, list(map(_line, failing)), legend, failing, section)


def _line(row: Row) -> Line:
    failed = row.at("reported", "fp16")
    others = [row.at("fixed", "fp16"), row.at("reported", "bf16"), row.at("reported", "fp32")]
    return [
        f"{recipe_title(row.workload.recipe)} ({row_text(row)})",
        entry(failed, ending),
        origins(failed),
        variant_title(row.workload.recipe, "fixed"),
        *(entry(runs, ending) if runs else ending(runs) for runs in others),
    ]


def systems_without_nan(section: Section) -> list[str]:
    """Names those that ran as reported in fp16, and never ended in NaN."""
    rows, _ = main_and_side_rows(section)
    tried = [run for row in rows for run in row.at("reported", "fp16")]
    failed = {run.recipe for run in tried if outcome_of(run) is Outcome.NAN}
    return list(dict.fromkeys(recipe_title(run.recipe) for run in tried if run.recipe not in failed))


def findings_paragraphs(table: Table) -> Iterator[str]:
    """Gives the same table for a terminal."""
    for system, failure, origin, fix, fixed, in_bf16, in_fp32 in table.texts[1:]:
        sentences = [system, f"In fp16: {failure}", f"It first appears in {origin}", f"With {fix}: {fixed}"]
        yield ". ".join([*sentences, f"Without it, in bf16: {in_bf16}", f"In fp32: {in_fp32}."])
    yield table.whole_caption
