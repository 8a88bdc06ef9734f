"""A table, before it is given a format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nanbench.bench.analysis.outcomes import Outcome, outcomes
from nanbench.bench.records import Record
from nanbench.bench.report import formats


class Entry(NamedTuple):
    text: str
    runs: Sequence[Record] = ()  # behind the text; a web page leads to their curves

    @property
    def outcome(self) -> str:
        """The worst among its runs."""
        counts = outcomes(self.runs)
        return next((outcome for outcome in Outcome if counts[outcome]), "")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    lines: Sequence[Sequence[Entry | str]]
    caption: str
    has_six_arms: bool = False  # as its last columns, which a phone sets under the labels

    @property
    def entries(self) -> list[list[Entry]]:
        return [[each if isinstance(each, Entry) else Entry(each) for each in line] for line in self.lines]

    @property
    def texts(self) -> list[list[str]]:
        return [list(self.header), *([entry.text for entry in line] for line in self.entries)]

    @property
    def markdown(self) -> str:
        return formats.markdown_blocks(formats.markdown_table(self.texts), f"{formats.markdown_text(self.caption)}\n")

    @property
    def latex(self) -> str:
        return formats.latex_table(f"{self.title}. {self.caption}", self.texts)
