"""Editing a function that a replay calls: which of its operands are half, and running it with the edited text."""

import ast
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.capture.tape import AutocastState
from nanbench.diagnosis.reruns import Rerun
from nanbench.diagnosis.source import Block, Widening
from nanbench.remedies.kinds import EditSource
from nanbench.torch_compat.dtypes import HALF_DTYPES

_NEEDS_NO_WIDENING = frozenset(("float", "double", "dtype", "device", "shape", "size", "dim", "ndim", "numel", "to"))


class LookAtBlock:
    """It runs the step once, and notes what the block's variables hold when each statement begins."""

    def __init__(self, block: Block) -> None:
        self.code: CodeType | None = None
        self._block = block
        self._operands: dict[int, ast.expr] = {}
        self._casts: dict[int, ast.Call] = {}
        self._device: str | None = None

    def widening(self, rerun: Rerun) -> Widening:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            rerun.trial()
        finally:
            sys.settrace(before)
        return Widening(list(self._operands.values()), self._device, list(self._casts.values()))

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code.co_filename == self._block.file and not code.co_name.startswith("<"):
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        assigned: set[str] = set()  # by the block, so they will be in fp32 already
        for statement in self._block.statements if event == "line" else ():
            if statement.lineno <= frame.f_lineno <= (statement.end_lineno or 0):
                self.code = frame.f_code
                self._device = self._device or AutocastState.now().device
                variables = {
                    name: value for name, value in {**frame.f_globals, **frame.f_locals}.items() if name not in assigned
                }
                self._operands |= {id(each): each for each in _half_operands(statement, variables)}
                self._casts |= {id(each): each for each in _casts_to_half(statement, variables)}
            assigned |= {each.id for each in ast.walk(statement) if _is_stored(each)}  # type: ignore[attr-defined]
        return self._on_line


def _is_stored(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _half_operands(node: ast.AST, variables: dict[str, Any]) -> Iterator[ast.expr]:
    if isinstance(node, ast.AugAssign) and _is_half(_value_of(node.target, variables)):
        yield node.target
    elif isinstance(node, ast.Attribute) and (node.attr in _NEEDS_NO_WIDENING or node.attr.endswith("_")):
        if not _is_half(_value_of(node.value, variables)):
            yield from _half_operands(node.value, variables)
    elif isinstance(node, ast.Name | ast.Attribute) and _is_half(_value_of(node, variables)):
        yield from [node] if isinstance(node.ctx, ast.Load) else []
    elif not isinstance(getattr(node, "ctx", None), ast.Store):
        for child in ast.iter_child_nodes(node):
            yield from _half_operands(child, variables)


def _casts_to_half(statement: ast.stmt, variables: dict[str, Any]) -> Iterator[ast.Call]:
    for call in ast.walk(statement):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.lineno == call.end_lineno:
            dtypes = [_value_of(each, variables) for each in call.args] if call.func.attr == "to" else []
            is_to_half = len(dtypes) == 1 and isinstance(dtypes[0], torch.dtype) and dtypes[0] in HALF_DTYPES
            if is_to_half or call.func.attr in ("half", "bfloat16"):
                yield call


def _value_of(node: ast.AST, variables: dict[str, Any]) -> Any:
    """Looks up a name, or an attribute that is stored as it is. No property is run."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    owner = _value_of(node.value, variables)
    if isinstance(owner, Tensor) and node.attr == "dtype":
        return owner.dtype
    if isinstance(owner, nn.Module) and not hasattr(type(owner), node.attr):
        return getattr(owner, node.attr, None)
    return getattr(owner, "__dict__", {}).get(node.attr)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


@contextmanager
def edited(code: CodeType, block: Block, edit: EditSource) -> Iterator[None]:
    """In the block, each function that has this code has the edited one. The file is not touched."""
    text = "".join(block.lines)
    if _compiled(text, code).co_code != code.co_code:
        raise RuntimeError("the file has changed since the run began")
    new = _compiled(edit.applied_to(text), code)
    with ExitStack() as restore:
        for function in gc.get_referrers(code):
            if isinstance(function, FunctionType):
                restore.callback(setattr, function, "__code__", code)
                function.__code__ = new
        yield


def _compiled(text: str, like: CodeType) -> CodeType:
    waiting = [compile(text, like.co_filename, "exec", dont_inherit=True)]
    while (code := waiting.pop()).co_firstlineno != like.co_firstlineno or code.co_name != like.co_name:
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    return code
