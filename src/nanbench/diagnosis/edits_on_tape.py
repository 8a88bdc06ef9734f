"""Editing lines outside any module. A replay has only their calls, so those are matched with the text."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from nanbench.capture.tape import Node, followed
from nanbench.diagnosis.replaying import Replay
from nanbench.diagnosis.reruns import Rerun
from nanbench.diagnosis.source import Block, Widening

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul", ast.Pow: "pow"}
_ALIASES = {
    "truediv": "div",
    "rtruediv": "div",
    "rdiv": "div",
    "rsub": "sub",
    "rpow": "pow",
    "rmul": "mul",
    "radd": "add",
}
_NEEDS_NO_WIDENING = frozenset(("float", "double", "to", "detach"))


def calls_in(block: Block, replay: Replay) -> list[Node]:
    """A model that is called there stays as it is."""
    return [node for node in replay.nodes if block.holds(node.location) and not node.has_weights and node.scale is None]


def widening_on_tape(block: Block, replay: Replay, rerun: Rerun) -> Widening | None:
    """It is None if a half operand cannot be found in the text."""
    calls = calls_in(block, replay)
    calls_a_model = any(node.has_weights and block.holds(node.location) for node in replay.nodes)
    halves = replay.half_operands(rerun)
    texts: dict[str, list[ast.expr]] = defaultdict(list)
    for statement in block.statements:
        for name, text in _operations(statement):
            texts[name].append(text)
    by_name: dict[str, list[Node]] = defaultdict(list)
    for node in calls:
        by_name[_ALIASES.get(node.name.strip("_"), node.name.strip("_"))].append(node)
    operands = []
    for name, nodes in by_name.items():
        for number, node in enumerate(nodes):
            places = [place for place in halves.get(node, ()) if not _is_made_by(calls, node, place)]
            if not places or name in _NEEDS_NO_WIDENING:
                continue
            if not texts[name] or len(nodes) % len(texts[name]):
                return None
            tensors = _tensor_operands(texts[name][number % len(texts[name])], node)
            if len(tensors) != len(node.sources):
                return None
            operands += [tensors[place] for place in places]
    device = next(filter(None, (node.autocast.device for node in calls)), None)
    return Widening(operands, None if calls_a_model else device)


def _is_made_by(calls: list[Node], node: Node, place: int) -> bool:
    output = followed(node.sources[place])
    return output is not None and output.node in calls


def _operations(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Gives them in the order in which they run, each with torch's name for it."""
    for child in ast.iter_child_nodes(node):
        yield from _operations(child)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield _OPERATORS[type(node.op)], node
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
        yield (node.func.attr if isinstance(node.func, ast.Attribute) else node.func.id).strip("_"), node
    elif isinstance(node, ast.Subscript):
        yield "getitem", node
    elif isinstance(node, ast.Attribute) and node.attr in ("T", "mT"):
        yield "get", node


def _tensor_operands(text: ast.expr, node: Node) -> list[ast.expr]:
    """Gives the text of each of the call's tensors, as far as that is certain."""
    if isinstance(text, ast.BinOp):
        return [side for side in (text.left, text.right) if not _is_literal(side)]
    if isinstance(text, ast.Subscript | ast.Attribute):
        return [text.value]
    assert isinstance(text, ast.Call)
    args = node.template[0]
    is_method = isinstance(text.func, ast.Attribute) and len(args) == len(text.args) + 1
    given = [text.func.value, *text.args] if is_method else text.args  # type: ignore[attr-defined]
    return [each for each, value in zip(given, args, strict=False) if hasattr(value, "dtype")]


def _is_literal(text: ast.expr) -> bool:
    return not any(isinstance(node, ast.Name) for node in ast.walk(text))
