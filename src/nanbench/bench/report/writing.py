"""Laying the tables out, and writing the report's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nanbench.bench.records import Record
from nanbench.bench.report import formats
from nanbench.bench.report.findings import findings
from nanbench.bench.report.grouping import Row, Section, machines, sections
from nanbench.bench.report.matrix import remedy_matrix
from nanbench.bench.report.speed import Speed, speed_tables
from nanbench.bench.report.summary import section_summary
from nanbench.bench.report.tables import TABLES, Entry, Table, with_header
from nanbench.bench.report.web import web_page
from nanbench.files import write_text

Entries = dict[str, list[Entry]]  # by precision
_COMMAND = "nanbench report RECORDS --out DIR"


def write_report(records: list[Record], out: Path, speeds: Sequence[Speed] = ()) -> str:
    """Writes README.md, report.html, their plots, the tables, and last summary.txt, which it returns."""
    filled = filled_tables(records, parts := sections(records))
    chapter, plots = findings(parts)
    write_csvs(filled, speeds, out)
    tables = [_write_table(each, out, speeds if each.table.name == "throughput" else ()) for each in filled]
    for plot in plots:
        write_text(out / plot.name, plot.svg)
    start, matrix = f"# Results\n\n{chapter}", remedy_matrix(parts, linked=True)
    briefs = [page if table.on_first_page else _link(table) for table, page in zip(TABLES, tables, strict=True)]
    write_text(out / "README.md", formats.markdown_blocks(start, *briefs))
    matrix = matrix and f"## Remedies\n\nEach cell leads to the curves of its runs.\n\n{matrix}"
    write_text(out / "report.html", web_page(formats.markdown_blocks(start, matrix, *tables), plots, "", parts))
    summary = "\n".join(map(section_summary, parts))
    write_text(out / "summary.txt", summary)
    return summary


class Filled(NamedTuple):
    table: Table
    parts: list[tuple[Section, dict[Row, Entries]]]


def filled_tables(records: list[Record], pooled: list[Section]) -> list[Filled]:
    """`pooled` are the records' sections in which CPUs stand together."""

    def entries(table: Table, section: Section) -> dict[Row, Entries]:
        return {row: {name: list(table.entries(runs)) for name, runs in row.runs.items()} for row in section.rows}

    apart = sections(records, by_machine=True)
    return [
        Filled(table, [(section, entries(table, section)) for section in (apart if table.by_machine else pooled)])
        for table in TABLES
    ]


def write_csvs(filled: list[Filled], speeds: Sequence[Speed], out: Path) -> None:
    """With a row for every cell, whether or not it can be cited."""
    for table, parts in filled:
        rows = [
            section.labels
            | row.labelled(row.overrides)
            | {"precision": precision, "hardware": machines(row.runs[precision])}
            | entry.labels
            | entry.values
            for section, entries in parts
            for row, found in entries.items()
            for precision, some in found.items()
            for entry in some
        ]
        write_text(out / f"{table.name}.csv", formats.csv_table(rows))
    if speeds:
        write_text(out / "speed.csv", formats.csv_table([row for speed in speeds for row in speed.rows()]))


def _link(table: Table) -> str:
    return f"## {table.title}\n\n{formats.markdown_text(table.legend)} [The table]({table.name}.md).\n"


def _shown(table: Table, rows: list[Row]) -> list[Row]:
    """A few runs that can be cited would be lost among hundreds that cannot."""
    citable = [table.citable([run for runs in row.runs.values() for run in runs]) for row in rows]
    recipes = {row.first.recipe for row, fit in zip(rows, citable, strict=True) if fit}
    return [row for row, fit in zip(rows, citable, strict=True) if fit or row.first.recipe not in recipes]


def _write_table(filled: Filled, out: Path, speeds: Sequence[Speed]) -> str:
    """As Markdown, which it returns, and as LaTeX."""
    table, markdown, latex = filled.table, [], []
    for caption, lines_of_speeds in speed_tables(speeds):
        markdown += [formats.markdown_text(caption) + "\n", formats.markdown_table(lines_of_speeds)]
        latex.append(formats.latex_table(f"{table.title}. {caption}", lines_of_speeds))
    for section, entries in filled.parts:
        shown = [row for row in _shown(table, section.rows) if any(entries[row].values())]
        lines = [
            line for row in shown for line in _lines(table, row.labelled(section.notes[row.overrides]), entries[row])
        ]
        if lines:
            used = dict.fromkeys(row.overrides for row in shown if row.overrides)
            caption = " ".join([section.caption, *(f"{section.notes[text].capitalize()}: {text}." for text in used)])
            markdown += [formats.markdown_text(caption) + "\n", formats.markdown_table(with_header(lines))]
            latex.append(formats.latex_table(f"{table.title}. {table.legend} {caption}", with_header(lines)))
    legend = f"{formats.markdown_text(table.legend)} Made by `{_COMMAND}`.\n"
    page = formats.markdown_blocks(f"## {table.title}\n", legend, *markdown or ["No run has any.\n"])
    write_text(out / f"{table.name}.md", page)
    write_text(
        out / f"{table.name}.tex",
        f"% Made by {_COMMAND}\n% Needs \\usepackage{{booktabs,longtable}}.\n" + "\n".join(latex),
    )
    return page


def _lines(table: Table, row: dict[str, Any], entries: Entries) -> list[dict[str, Any]]:
    if not table.by_precision:
        return [row | {"precision": name} | entry.labels for name, some in entries.items() for entry in some]
    # An entry without labels, such as "diverged", holds for every line of its row.
    labels = dict.fromkeys(tuple(entry.labels.items()) for some in entries.values() for entry in some if entry.labels)
    return [
        row
        | dict(line)
        | {name: entry.text for name, some in entries.items() for entry in some if entry.labels in ({}, dict(line))}
        for line in labels or [()]
    ]
