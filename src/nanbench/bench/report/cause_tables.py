"""Where runs failed, and how near the others came to it."""

from collections.abc import Sequence

from nanbench.bench.analysis.grouping import Row, Section
from nanbench.bench.analysis.margins import tightest
from nanbench.bench.analysis.outcomes import is_due_to_precision
from nanbench.bench.records import Record
from nanbench.bench.report.table import Entry, Table
from nanbench.bench.report.tables import entry, incidence_text, row_labels
from nanbench.bench.report.words import origins, span_text


def cause_table(rows: Sequence[Row], section: Section) -> Table:
    shown = [row for row in rows if any(run.ended_in_nan for run in row.runs)]
    header, labels = row_labels(shown)
    lines: list[list[Entry | str]] = []
    for row in shown:
        for arm, runs in row.cells.items():
            failed = [run for run in runs if run.ended_in_nan]
            if failed:
                facts = _facts(failed, row.at(arm.variant, "fp32"))
                lines.append([*labels(row), " ".join(arm), entry(runs, incidence_text), *facts])
    names = ["cell", "NaN", "after updates", "first appears in", "had learned", "seed trains in fp32"]
    legend = "Where the first failing step turned non-finite. The last two columns count the runs that ended in NaN."
    return Table.of_rows("Causes", [*header, *names], lines, legend, shown, section)


def _facts(failed: list[Record], in_fp32: list[Record]) -> list[str]:
    twins = [is_due_to_precision(run, in_fp32) for run in failed]
    return [
        span_text((run.updates for run in failed), ","),
        origins(failed) or failed[0].reason or "",
        str(sum(run.has_learned for run in failed)),
        "not run" if twins.count(None) == len(twins) else str(twins.count(True)),
    ]


def margin_table(section: Section) -> Table:
    header, labels = row_labels(section.rows)
    lines = []
    for row in section.rows:
        for arm, runs in row.cells.items():
            margins = list(filter(None, map(tightest, runs)))
            if margins:
                lines.append([*labels(row), " ".join(arm), str(min(margins))])
    legend = "The value that came nearest to what fp16 can hold, on the sampled updates. A bit is one doubling."
    return Table.of_rows("Margins", [*header, "cell", "nearest to the limit"], lines, legend, section.rows, section)
