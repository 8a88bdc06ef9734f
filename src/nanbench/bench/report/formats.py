"""Rows of text as Markdown, LaTeX, CSV and plain columns. A user's text stays text in each."""

import csv
import io
import re
from typing import Any

_WRAP_BEYOND = 28  # characters in a LaTeX cell
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"–": "--", "†": r"\dag{}", "‡": r"\ddag{}"}
)


def markdown_text(text: str) -> str:
    # An underscore inside a word is plain text already.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    escaped = " ".join(text.split()).replace("--", "-\0-").translate(_LATEX).replace("\0", "{}")
    return re.sub(r"(?<=\w\.)(?=[a-z]{3})", r"\\allowbreak{}", escaped)  # inside a module's long name


def markdown_blocks(*blocks: str) -> str:
    """Joins them with a blank line between those that are not empty."""
    return "\n".join(filter(None, blocks))


def marked_up_table(lines: list[list[str]]) -> str:
    """Makes a table of cells that are Markdown already.

    The first line is the header, and a header alone gives nothing.
    """
    if len(lines) < 2:
        return ""
    header, *body = [f"| {' | '.join(line)} |\n" for line in lines]
    return "".join([header, "|" + "---|" * len(lines[0]) + "\n", *body])


def markdown_table(lines: list[list[str]]) -> str:
    return marked_up_table([list(map(markdown_text, line)) for line in lines])


def latex_table(caption: str, lines: list[list[str]]) -> str:
    """Needs the packages booktabs and longtable."""
    header, *body = [" & ".join(map(latex_text, line)) + r" \\" for line in lines]
    longest = [max(map(len, column)) for column in zip(*lines, strict=True)]
    columns = "".join("l" if length <= _WRAP_BEYOND else r"p{0.2\linewidth}" for length in longest)
    opening = [r"{\scriptsize\setlength{\tabcolsep}{3pt}", rf"\begin{{longtable}}{{{columns}}}"]
    top = [rf"\caption{{{latex_text(caption)}}} \\", r"\toprule", header, r"\midrule", r"\endfirsthead"]
    repeated = [r"\toprule", header, r"\midrule", r"\endhead"]
    return "\n".join([*opening, *top, *repeated, *body, r"\bottomrule", r"\end{longtable}}", ""])


def plain_table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def csv_table(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_value(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run it as a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value
