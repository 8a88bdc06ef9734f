"""The main result: for each system that fails as reported, where it fails and what its fix did."""

from collections.abc import Iterator, Sequence
from statistics import median

from evidence import Evidence

from nanbench.bench.analysis.grouping import Row
from nanbench.bench.analysis.outcomes import Outcome, mostly, outcomes
from nanbench.bench.analysis.statistics import wers
from nanbench.bench.records import Record
from nanbench.bench.report.captions import caption
from nanbench.bench.report.table import Table
from nanbench.bench.report.words import origins, recipe_title, row_text, variant_title


def ending(runs: Sequence[Record]) -> str:
    """Such as "NaN in 1 of 5; trained in 4 of 5, to 20% WER"."""
    counts, words = outcomes(runs), {Outcome.NAN: "NaN", Outcome.COLLAPSED: "collapsed", Outcome.TRAINED: "trained"}
    text = "; ".join(f"{words[each]} in {counts[each]} of {len(runs)}" for each in Outcome if counts[each])
    trained = wers([run for run in runs if outcomes([run])[Outcome.TRAINED]])
    return text + (f", to {median(trained):.0f}% WER" if trained else "") if runs else "not run"


def failing_rows(evidence: Evidence) -> list[Row]:
    return [row for row in evidence.emulated.rows if mostly(Outcome.NAN, row.at("reported", "fp16"))]


def findings_table(evidence: Evidence) -> Table:
    rows = failing_rows(evidence)
    lines = [
        [
            f"{recipe_title(row.workload.recipe)} ({row_text(row)})",
            ending(row.at("reported", "fp16")),
            origins(row.at("reported", "fp16")),
            variant_title(row.workload.recipe, "fixed"),
            ending(row.at("fixed", "fp16")),
            ending(row.at("reported", "bf16")),
            ending(row.at("reported", "fp32")),
        ]
        for row in rows
    ]
    header = [
        "system",
        "in fp16",
        "the NaN first appears in",
        "the fix",
        "with the fix, in fp16",
        "without it, in bf16",
        "without it, in fp32",
    ]
    legend = "A WER is the median of the runs that trained."
    return Table("Findings", header, lines, caption(legend, rows, evidence.emulated))


def findings_paragraphs(table: Table) -> Iterator[str]:
    """The same table, for a terminal."""
    for system, failure, origin, fix, fixed, in_bf16, in_fp32 in table.texts[1:]:
        sentences = [system, f"In fp16: {failure}", f"It first appears in {origin}", f"With {fix}: {fixed}"]
        yield ". ".join([*sentences, f"Without it, in bf16: {in_bf16}", f"In fp32: {in_fp32}."])
    yield table.caption
