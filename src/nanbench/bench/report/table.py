"""A table, before it is given a format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from nanbench.bench.analysis.grouping import Row, Section, runs_of
from nanbench.bench.analysis.outcomes import Outcome, outcomes
from nanbench.bench.records import Record
from nanbench.bench.report import formats
from nanbench.bench.report.captions import caption, hardware_note


class Entry(NamedTuple):
    """This is the text of one cell, with the runs behind it. A web page leads to their curves."""

    text: str
    runs: Sequence[Record] = ()

    @property
    def worst_outcome(self) -> str:
        counts = outcomes(self.runs)
        return next((outcome for outcome in Outcome if counts[outcome]), "")


Line = Sequence[Entry | str]


@dataclass(frozen=True)
class Table:
    """The hardware stands apart from the caption, so that a page of many tables can say it once."""

    title: str
    header: Sequence[str]
    lines: Sequence[Line]
    caption: str
    hardware: str = ""

    @classmethod
    def of_rows(
        cls,
        title: str,
        header: Sequence[str],
        lines: Sequence[Line],
        legend: str,
        rows: Sequence[Row],
        section: Section,
    ) -> Self:
        """Adds to the legend where the runs of these rows come from."""
        return cls(title, header, lines, caption(legend, rows), hardware_note(runs_of(rows), section.protocol))

    def without_hardware(self) -> Self:
        return replace(self, hardware="")

    @property
    def whole_caption(self) -> str:
        return f"{self.caption} {self.hardware}".strip()

    @property
    def entries(self) -> list[list[Entry]]:
        return [list(map(_as_entry, line)) for line in self.lines]

    @property
    def texts(self) -> list[list[str]]:
        body = [[entry.text for entry in line] for line in self.entries]
        return [list(self.header), *body]

    @property
    def markdown(self) -> str:
        caption_text = formats.markdown_text(self.whole_caption)
        return formats.markdown_blocks(formats.markdown_table(self.texts), f"{caption_text}\n")

    @property
    def latex(self) -> str:
        return formats.latex_table(f"{self.title}. {self.whole_caption}", self.texts)


def _as_entry(cell: Entry | str) -> Entry:
    return cell if isinstance(cell, Entry) else Entry(cell)
