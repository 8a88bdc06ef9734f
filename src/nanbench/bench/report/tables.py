"""The tables of NaN incidence and WER, and the differences that the seeds show."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from nanbench.bench.analysis.comparisons import comparisons
from nanbench.bench.analysis.grouping import SIX_ARMS, Row, Section, grouped, runs_of
from nanbench.bench.analysis.outcomes import COLLAPSE_RULE, Outcome, outcomes
from nanbench.bench.analysis.statistics import comparable_errors, wers, wilson_interval
from nanbench.bench.config.protocol import PRETRAINING
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.records import Record
from nanbench.bench.report.captions import marks
from nanbench.bench.report.table import Entry, Line, Table
from nanbench.bench.report.words import NO_DIFFERENCE, difference_text, recipe_title, row_text, span_text

CellText = Callable[[Sequence[Record]], str]


def baseline_rows(section: Section) -> list[Row]:
    return [row for row in section.rows if any(arm in row.cells for arm in SIX_ARMS)]


def main_and_side_rows(section: Section) -> tuple[list[Row], list[Row]]:
    """Where a system ran in fp16 with no settings of its own, its other settings and sizes are side experiments."""
    rows = baseline_rows(section)
    plain = [row.workload for row in rows if not row.settings and row.at("reported", "fp16")]
    side = []
    for row in rows:
        sizes = {workload.size for workload in plain if workload.recipe == row.workload.recipe}
        if sizes and (row.settings or row.workload.size not in sizes):
            side.append(row)
    return [row for row in rows if row not in side], side


def row_labels(rows: Sequence[Row]) -> tuple[list[str], Callable[[Row], list[str]]]:
    """Returns the first columns' names, and what fills them. What all rows share is left to the caption."""
    corpora = {row.workload.corpus for row in rows}
    sizes = {row.workload.size for row in rows if row.workload.name != PRETRAINING}  # that workload names its size
    varied = [name for name, values in (("corpus", corpora), ("size", sizes)) if len(values) > 1]

    def labels(row: Row) -> list[str]:
        values = [getattr(row.workload, name) for name in varied]
        return [recipe_title(row.workload.recipe), *values, row_text(row) + _copy_text(row, rows)]

    return ["system", *varied, "workload"], labels


def _copy_text(row: Row, rows: Sequence[Row]) -> str:
    """Tells this row's data from another copy of its corpus, on which the same system ran."""
    own = row.workload
    alike = [
        other.workload for other in rows if (other.workload.recipe, other.workload.corpus) == (own.recipe, own.corpus)
    ]
    if all(other.fingerprint in (own.fingerprint, REENCODED_GRID.fingerprint) for other in alike):
        return ""
    if own.fingerprint == REENCODED_GRID.fingerprint:
        return ", re-encoded"
    return f", data {own.fingerprint[:4]}"


def entry(runs: Sequence[Record], text_of: CellText) -> Entry:
    if not runs:
        return Entry("")
    return Entry(text_of(runs) + marks(runs), runs)


def _six_columns(
    title: str, section: Section, text_of: CellText, legend_of: Callable[[list[Row]], str]
) -> Iterator[Table]:
    titles = (title, f"{title}: side experiments")
    for own_title, rows in zip(titles, main_and_side_rows(section), strict=True):
        header, labels = row_labels(rows)
        lines: list[Line] = []
        for row in rows:
            cells = [entry(row.at(*arm), text_of) for arm in SIX_ARMS]
            lines.append([*labels(row), *cells])
        yield Table.of_rows(own_title, [*header, *map(" ".join, SIX_ARMS)], lines, legend_of(rows), rows, section)


def incidence_text(runs: Sequence[Record]) -> str:
    counts = outcomes(runs)
    text = f"{counts[Outcome.NAN]}/{len(runs)}"
    if counts[Outcome.COLLAPSED]:
        text += f", {counts[Outcome.COLLAPSED]} collapsed"
    return text


def wer_text(runs: Sequence[Record]) -> str:
    found = wers(runs)
    if not found:
        if outcomes(runs)[Outcome.NAN] == len(runs):
            return "NaN"
        return "no WER"
    text = f"{median(found):.1f}"
    if len(found) > 1:
        text += f" ({min(found):.1f}–{max(found):.1f})"
    if len(found) < len(runs):
        text += f", {len(found)} of {len(runs)}"
    return text


def incidence_tables(section: Section) -> Iterator[Table]:
    return _six_columns("NaN incidence", section, incidence_text, _incidence_legend)


def _incidence_legend(rows: list[Row]) -> str:
    cells = [row.at(*arm) for row in rows for arm in SIX_ARMS]
    intervals = []
    for total, failed in sorted({(len(runs), outcomes(runs)[Outcome.NAN]) for runs in cells if runs}):
        low, high = wilson_interval(failed, total)
        intervals.append(f"{failed}/{total} is {low:.0f}–{high:.0f}%")
    legend = f"Runs that ended in NaN, of all runs. {COLLAPSE_RULE} As a 95% Wilson interval, {', '.join(intervals)}."
    if not all(cells):
        legend += " A blank cell has not been run."
    return legend


def wer_tables(section: Section) -> Iterator[Table]:
    return _six_columns("Word error rate", section, wer_text, _wer_legend)


def _wer_legend(rows: list[Row]) -> str:
    legend = "Percent, on the test split: the median of the runs that stayed finite, and their range."
    return " ".join([legend, *partly_scored(runs_of(rows))])


def partly_scored(runs: Sequence[Record]) -> Iterator[str]:
    """Gives a sentence for each system that read only a part of its test split."""
    by_split = grouped(runs, lambda run: (run.recipe, run.data.splits.test.utterances + run.data.splits.test.lost))
    for (recipe, listed), some in sorted(by_split.items()):
        counts = {errors.utterances for run in some for errors in comparable_errors([run]).values()}
        partial_counts = [count for count in counts if count < listed]
        if partial_counts:
            yield f"{recipe_title(recipe)} is scored on {span_text(partial_counts)} of {listed} utterances."


def difference_table(section: Section) -> Table:
    rows = baseline_rows(section)
    header, labels = row_labels(rows)
    found = comparisons(rows)
    lines = [
        [*labels(row), " ".join(arm), " ".join(baseline), difference_text(difference), str(difference.pairs)]
        for row, arm, baseline, difference in found
        if difference.is_shown
    ]
    legend = (
        "The mean difference over paired seeds, in points of WER, with its 95% interval. Each fix is compared with "
        f"reported, and each half precision with fp32. Of {len(found)} comparisons, {len(found) - len(lines)} have "
        f"{NO_DIFFERENCE}, after Holm's correction."
    )
    return Table("Differences in WER", [*header, "cell", "against", "difference", "pairs"], lines, legend)
