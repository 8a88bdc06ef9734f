"""Laying the tables out, and writing the report's files."""

import re
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

from nanbench.files import write_text
from nanbench.records import PRECISIONS
from nanbench.report import formats
from nanbench.report.grouping import Row, Section, sections
from nanbench.report.reading import Record
from nanbench.report.tables import TABLES, Entry, Table
from nanbench.scoring.wer import WordErrors

Entries = dict[str, list[Entry]]  # by precision


def write_report(records: list[Record], out: Path) -> str:
    """Writes each table in three formats, README.md with all of them, and last summary.txt, which it returns."""
    parts, pages = sections(records), []
    for table in TABLES:
        markdown, latex, rows = [f"## {table.title}\n", formats.markdown_text(table.legend) + "\n"], [], []
        for section in parts:
            entries = [
                (row, {name: list(table.entries(runs)) for name, runs in row.runs.items()}) for row in section.rows
            ]
            if lines := _with_header([line for row, found in entries for line in _lines(table, row, found)]):
                markdown += [formats.markdown_text(section.caption) + "\n", formats.markdown_table(lines)]
                latex.append(formats.latex_table(f"{table.title}. {table.legend} {section.caption}", lines))
            rows += [
                section.labels | row.labels | {"precision": precision} | entry.labels | entry.values
                for row, found in entries
                for precision, some in found.items()
                for entry in some
            ]
        pages.append("\n".join(markdown if rows else [*markdown, "No run has any.\n"]))
        write_text(out / f"{table.name}.md", pages[-1])
        write_text(out / f"{table.name}.tex", "% Needs \\usepackage{booktabs,longtable}.\n" + "\n".join(latex))
        write_text(out / f"{table.name}.csv", formats.csv_table(rows))
    write_text(out / "README.md", "\n".join(["# Results\n", *pages]))
    summary = "\n".join(map(_summary, parts))
    write_text(out / "summary.txt", summary)
    return summary


def _lines(table: Table, row: Row, entries: Entries) -> list[dict[str, Any]]:
    if not table.by_precision:
        return [row.labels | {"precision": name} | entry.labels for name, some in entries.items() for entry in some]
    # An entry without labels, such as "diverged", holds for every line of its row.
    labels = dict.fromkeys(tuple(entry.labels.items()) for some in entries.values() for entry in some if entry.labels)
    return [
        row.labels
        | dict(line)
        | {name: entry.text for name, some in entries.items() for entry in some if entry.labels in ({}, dict(line))}
        for line in labels or [()]
        if any(entries.values())
    ]


def _with_header(lines: list[dict[str, Any]]) -> list[list[str]]:
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if name not in PRECISIONS] + [name for name in PRECISIONS if name in names]
    if all(line["stress"] == 1 for line in lines):
        columns = [name for name in columns if name != "stress"]
    body = [
        [f"{value:g}" if isinstance(value := line.get(name, ""), float) else str(value) for name in columns]
        for line in lines
    ]
    return [columns, *body] if lines else []


def _outcome(runs: list[Record]) -> str:
    if diverged := sum(run.outcome == "diverged" for run in runs):
        return f"DIVERGED {diverged}/{len(runs)}"
    if stalled := sum(run.outcome == "stalled" for run in runs):
        return f"stalled {stalled}/{len(runs)}"
    headlines = [run.scores[0] for run in runs if run.scores and run.scores[0].split == "test"]
    wers = [wer for score in headlines if (wer := WordErrors.from_tally(score.tally).wer) is not None]
    return f"ok, WER {fmean(wers):.1f}%" if wers else "ok"


def _summary(section: Section) -> str:
    lines = [row.labels | {name: _outcome(runs) for name, runs in row.runs.items()} for row in section.rows]
    for line in lines:  # the overrides would not fit a terminal, and the tables have them
        line["variant"] = re.sub(r" \(.*\)", "", line["variant"])
    return f"{textwrap.fill(section.caption, 100)}\n\n{formats.plain_table(_with_header(lines))}"
