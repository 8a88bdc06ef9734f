"""A few statements of a user's file, and their text with some operands widened to fp32."""

import ast
import linecache
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nanbench.remedies.kinds import EditSource

_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr
_PRIMARY = ast.Name | ast.Attribute | ast.Subscript | ast.Call
_WINDOWS = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2), (3, 0), (0, 3))  # statements before it, and after it
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.MatMult: "@", ast.Pow: "**"}


class Widening(NamedTuple):
    """This is how a block is to be changed."""

    operands: Iterable[ast.expr]  # each gets `.float()`
    device: str | None  # whose autocast is turned off
    casts: Iterable[ast.Call] = ()  # to half, each on one line; they become `.float()`
    cast_back: str | None = None  # the method that rounds the last statement's value again


@dataclass(frozen=True)
class Block:
    """These are neighbouring statements, each on lines of its own."""

    file: str
    lines: list[str]  # of the whole file
    tree: ast.Module
    statements: list[ast.stmt]

    @property
    def first(self) -> int:
        return self.statements[0].lineno

    @property
    def last(self) -> int:
        return self.statements[-1].end_lineno or self.first

    def holds(self, location: str | None) -> bool:
        file, _, line = (location or "").rpartition(":")
        return file == self.file and self.first <= int(line) <= self.last

    def edit(self, widening: Widening) -> EditSource | None:
        """It is None if nothing would change."""
        old = "".join(self.lines[self.first - 1 : self.last]).rstrip("\n")
        new = self._with_insertions(self._insertions(widening))
        if widening.device:
            indent = old[: len(old) - len(old.lstrip())]
            opening = [f'with torch.autocast("{widening.device}", enabled=False):']
            opening = opening if self._imports_torch() else ["import torch", *opening]
            deeper = "\t" if indent.startswith("\t") else "    "
            new = "\n".join([*(indent + line for line in opening), textwrap.indent(new, deeper)])
        if new != old:
            return EditSource(self.file, self.first, old, new)
        return None

    def _imports_torch(self) -> bool:
        aliases = (alias for node in self.tree.body if isinstance(node, ast.Import) for alias in node.names)
        return any(alias.name.partition(".")[0] == "torch" and not alias.asname for alias in aliases)

    def _insertions(self, widening: Widening) -> list[tuple[int, int, int, str]]:
        """Each has a line, a column, the number of bytes that it replaces, and its text."""
        found = []
        widened = {id(operand): operand for operand in widening.operands}
        for statement in self.statements:
            if isinstance(statement, ast.AugAssign) and id(statement.target) in widened:
                del widened[id(statement.target)]
                found += _out_of_place(statement)
        for operand in widened.values():
            found += _called_on(operand, "float")
        for cast in widening.casts:
            end = cast.end_col_offset or 0
            start = (cast.func.end_col_offset or 0) - len(getattr(cast.func, "attr", ""))
            found.append((cast.lineno, start, end - start, "float()"))
        value = getattr(self.statements[-1], "value", None)
        if widening.cast_back and value:
            found += _called_on(value, widening.cast_back)
        return found

    def _with_insertions(self, insertions: list[tuple[int, int, int, str]]) -> str:
        lines = [line.encode() for line in self.lines[self.first - 1 : self.last]]
        # From the end, so that the columns before stay right. At one place, the later text stays the later.
        for _, (line, column, length, text) in sorted(enumerate(insertions), key=lambda each: (each[1][:2], each[0]))[
            ::-1
        ]:
            old = lines[line - self.first]
            lines[line - self.first] = old[:column] + text.encode() + old[column + length :]
        return b"".join(lines).decode().rstrip("\n")


def _called_on(value: ast.expr, method: str) -> list[tuple[int, int, int, str]]:
    end = value.end_lineno or 0, value.end_col_offset or 0, 0
    if isinstance(value, _PRIMARY):
        return [(*end, f".{method}()")]
    return [(value.lineno, value.col_offset, 0, "("), (*end, f").{method}()")]


def _out_of_place(statement: ast.AugAssign) -> list[tuple[int, int, int, str]]:
    """A sum in place would stay in half."""
    target = statement.target
    value = statement.value
    sign = _SIGNS.get(type(statement.op))
    if sign is None or not statement.lineno == value.lineno == statement.end_lineno:
        return []
    start = target.end_col_offset or 0
    end = statement.end_col_offset or 0
    text = ast.unparse(value) if isinstance(value, _PRIMARY) else f"({ast.unparse(value)})"
    return [(statement.lineno, start, end - start, f" = {ast.unparse(target)}.float() {sign} {text}")]


def blocks_around(location: str) -> Iterator[Block]:
    """Gives the statement at this line alone, and then with more and more of its neighbours."""
    file, _, number = location.rpartition(":")
    lines = linecache.getlines(file)
    tree = ast.parse("".join(lines))
    for body in _bodies(tree):
        for place, statement in enumerate(body):
            if isinstance(statement, _SIMPLE) and statement.lineno <= int(number) <= (statement.end_lineno or 0):
                windows = (
                    body[place - before : place + after + 1]
                    for before, after in _WINDOWS
                    if before <= place < len(body) - after
                )
                for statements in windows:
                    if all(_stands_alone(each, lines) for each in statements):
                        yield Block(file, lines, tree, statements)


def _bodies(tree: ast.Module) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        bodies = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
        yield from (body for body in bodies if isinstance(body, list))


def _stands_alone(statement: ast.stmt, lines: list[str]) -> bool:
    before = lines[statement.lineno - 1].encode()[: statement.col_offset].strip()
    after = lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :].strip()
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return isinstance(statement, _SIMPLE) and not (before or is_docstring) and after[:1] in (b"", b"#")
