"""A whole report, as chapters of tables and pictures in the order in which they are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from nanbench.bench.analysis.grouping import Section, sections
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.analysis.speed import speed_tables
from nanbench.bench.analysis.throughput import is_of_the_six_cells
from nanbench.bench.report import bf16_true, findings, tables
from nanbench.bench.report.captions import hardware_note
from nanbench.bench.report.cause_tables import cause_table, margin_table
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.pretraining_sweep_table import pretraining_sweep_table
from nanbench.bench.report.remedy_table import remedy_tables
from nanbench.bench.report.run_plots import failure_plot
from nanbench.bench.report.sweep_plots import sweep_plot
from nanbench.bench.report.table import Table
from nanbench.bench.report.throughput_tables import throughput_tables

THREE_TABLES = ("nan_incidence", "wer", "throughput")


@dataclass(frozen=True)
class Chapter:
    """These are the tables and pictures under one heading."""

    title: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()

    def without_hardware(self) -> "Chapter":
        bare_tables = [table.without_hardware() for table in self.tables]
        return Chapter(self.title, bare_tables, [plot.without_hardware() for plot in self.plots])

    def markdown(self, folder: str = "") -> str:
        """Leaves out its own heading. `folder` is where its pictures are. Neighbours with one caption share it."""
        blocks = []
        for table, following in zip_longest(self.tables, self.tables[1:]):
            if table.title != self.title:
                blocks.append(f"### {markdown_text(table.title)}\n")
            if following and following.whole_caption == table.whole_caption:
                blocks.append(markdown_table(table.texts))
            else:
                blocks.append(table.markdown)
        return markdown_blocks(*blocks, *(plot.markdown(folder) for plot in self.plots))

    @property
    def latex(self) -> str:
        return "% Needs \\usepackage{booktabs,longtable}.\n" + "\n".join(table.latex for table in self.tables)


@dataclass(frozen=True)
class Report:
    """This is all that some records show, before it is written in any format."""

    measured: Measured
    sections: list[Section]
    chapters: dict[str, Chapter]  # by the name of its files

    @classmethod
    def of(cls, measured: Measured) -> "Report":
        parts = sections(measured.records)
        remedies = [table for part in parts for table in remedy_tables(part, measured.speeds)]
        failures = [failure_plot(row, part) for part in parts for row in part.rows]
        chapters = {
            "findings": _chapter(findings.TITLE, map(findings.findings_table, parts)),
            "nan_incidence": _chapter("NaN incidence", chain(*map(tables.incidence_tables, parts))),
            "wer": _chapter("Word error rate", chain(*map(tables.wer_tables, parts))),
            "throughput": _chapter("Throughput", throughput_tables(measured)),
            "differences": _chapter("Differences in WER", map(tables.difference_table, parts)),
            "remedies": _chapter("Remedies", remedies),
            "bf16_true": _chapter(bf16_true.TITLE, map(bf16_true.bf16_true_table, parts)),
            "speed": _chapter("Other timings", _other_timings(measured)),
            "causes": _chapter("Causes", (cause_table(part.rows, part) for part in parts), failures),
            "sweep": _chapter("The sweep", map(pretraining_sweep_table, parts), map(sweep_plot, parts)),
            "margins": _chapter("Margins", map(margin_table, parts)),
        }
        return cls(measured, parts, chapters)

    @property
    def shared_hardware(self) -> str:
        """It is empty where the tables differ in their arithmetic or protocol, so that each must say its own."""
        if len(self.sections) != 1:
            return ""
        return hardware_note(self.measured.records, self.sections[0].protocol)

    @property
    def on_one_page(self) -> dict[str, Chapter]:
        """These are the chapters for a page that says `shared_hardware` once."""
        if not self.shared_hardware:
            return self.chapters
        return {name: chapter.without_hardware() for name, chapter in self.chapters.items()}

    @property
    def shown(self) -> dict[str, Chapter]:
        return {name: chapter for name, chapter in self.on_one_page.items() if chapter.tables or chapter.plots}


def _other_timings(measured: Measured) -> list[Table]:
    others = [speed for speed in measured.speeds if not is_of_the_six_cells(speed)]
    return [Table("Other timings", header, lines, caption) for caption, (header, *lines) in speed_tables(others)]


def _chapter(title: str, found: Iterable[Table], plots: Iterable[Plot | None] = ()) -> Chapter:
    return Chapter(title, [table for table in found if table.lines], list(filter(None, plots)))
