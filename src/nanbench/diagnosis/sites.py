"""Which module and which line an operation belongs to, in the forward pass or the backward one."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_PACKAGE = Path(__file__).parents[1]
_TOOL = ("precision", "remedies", "diagnosis", "watching")
_NOT_THE_USERS = (
    *(f"{folder}/" for folder in (Path(torch.__file__).parent, *(_PACKAGE / part for part in _TOOL))),
    contextlib.__file__,
)


@dataclass(frozen=True)
class Site:
    phase: str
    module: str  # "" is the model itself, or the loss function around it
    op: str | None = None
    location: str | None = None


def op_name(op: Any) -> str:
    name = op.overloadpacket.__name__.lstrip("_").removeprefix("native_")
    return "to" if name == "to_copy" else str(name)


def _users_line() -> str | None:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


class Sites:
    def __init__(self) -> None:
        self._running: list[str] = []
        self._by_node: dict[int, Site] = {}
        self._newest: tuple[int, Site] | None = None

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        # A GPU's backward pass would run on another thread, where autograd numbers a checkpoint's nodes afresh.
        with torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def current(self, op: Any, operands: list[Tensor]) -> Site:
        """For a backward operation, the site of the forward one whose derivative it is. Call it for every op."""
        node = torch._C._current_autograd_node()
        maker = None if node is None else self._maker(node)
        # Activation checkpointing runs forward passes inside the backward one.
        if maker and not (self._running or torch.is_grad_enabled()):
            return replace(maker, phase="backward")
        module = self._running[-1] if self._running else maker.module if maker else ""
        site = Site("forward", module, op_name(op), _users_line())
        if any(operand.requires_grad for operand in operands):
            self._claim_nodes(site)
        return site

    def _claim_nodes(self, site: Site) -> None:
        """Autograd numbers an op's node just before the op runs. Any between two ops are the earlier one's."""
        number = torch.autograd._get_sequence_nr() - 1
        if self._newest is None or number > self._newest[0]:
            if self._newest:
                self._by_node |= dict.fromkeys(range(self._newest[0] + 1, number), self._newest[1])
            self._by_node[number], self._newest = site, (number, site)

    def _maker(self, node: Any) -> Site:
        if site := self._by_node.get(node._sequence_nr()):
            return site
        return Site("backward", "", node.name())
