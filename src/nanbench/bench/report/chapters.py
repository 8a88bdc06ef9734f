"""A whole report, as chapters of tables and pictures in the order in which they are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from nanbench.bench.analysis.grouping import Section, sections
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.analysis.speed import speed_tables
from nanbench.bench.analysis.throughput import is_of_the_six_cells
from nanbench.bench.report import tables
from nanbench.bench.report.cause_tables import cause_table, margin_table
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.remedy_table import remedy_tables
from nanbench.bench.report.run_plots import failure_plot
from nanbench.bench.report.sweep_plots import sweep_plot
from nanbench.bench.report.table import Table

THREE_TABLES = ("nan_incidence", "wer", "throughput")


@dataclass(frozen=True)
class Chapter:
    title: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()

    def markdown(self, folder: str = "") -> str:
        """Without its own heading. `folder` is where its pictures are. Neighbours with one caption share it."""
        blocks = []
        for each, following in zip_longest(self.tables, self.tables[1:]):
            blocks += [f"### {markdown_text(each.title)}\n"] * (each.title != self.title)
            blocks += [markdown_table(each.texts) if following and following.caption == each.caption else each.markdown]
        return markdown_blocks(*blocks, *(plot.markdown(folder) for plot in self.plots))

    @property
    def latex(self) -> str:
        return "% Needs \\usepackage{booktabs,longtable}.\n" + "\n".join(table.latex for table in self.tables)


@dataclass(frozen=True)
class Report:
    measured: Measured
    sections: list[Section]
    chapters: dict[str, Chapter]  # by the name of its files

    @classmethod
    def of(cls, measured: Measured) -> "Report":
        parts = sections(measured.records)
        compared, filled = [part for part in parts if tables.baseline_rows(part)], [part for part in parts if part.rows]
        others = speed_tables([speed for speed in measured.speeds if not is_of_the_six_cells(speed)])
        failures = (failure_plot(row, part) for part in parts for row in part.rows)
        chapters = {
            "nan_incidence": _chapter("NaN incidence", map(tables.incidence_table, compared)),
            "wer": _chapter("Word error rate", map(tables.wer_table, compared)),
            "throughput": _chapter("Throughput", tables.throughput_tables(measured)),
            "differences": _chapter("Differences in WER", map(tables.difference_table, compared)),
            "remedies": _chapter("Remedies", (each for part in parts for each in remedy_tables(part, measured.speeds))),
            "speed": _chapter(
                "Other timings", (Table("Other timings", top, rest, words) for words, (top, *rest) in others)
            ),
            "causes": replace(
                _chapter("Causes", (cause_table(part.rows, part) for part in filled)),
                plots=list(filter(None, failures)),
            ),
            "sweep": Chapter("The sweep", plots=list(filter(None, map(sweep_plot, parts)))),
            "margins": _chapter("Margins", map(margin_table, filled)),
        }
        return cls(measured, parts, chapters)

    @property
    def shown(self) -> dict[str, Chapter]:
        return {name: each for name, each in self.chapters.items() if each.tables or each.plots}


def _chapter(title: str, found: Iterable[Table]) -> Chapter:
    return Chapter(title, [table for table in found if table.lines])
