"""Which module and which line an operation belongs to, in the forward pass or the backward one."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from nanbench.torch_compat import private

_PACKAGE = Path(__file__).parents[1]
# The benchmark's models are traced as a user's would be. Every other folder of the package is the tool's own.
_TOOL = [folder for folder in _PACKAGE.iterdir() if folder.is_dir() and folder.name not in ("bench", "commands")]
_NOT_THE_USERS = (
    *(f"{folder}/" for folder in (Path(torch.__file__).parent, *_TOOL)),
    contextlib.__file__,
    functools.__file__,
    "<frozen ",
)


@dataclass(frozen=True)
class Site:
    """This is where an operation ran: its pass, its module and its line."""

    phase: str
    module: str  # "" is the model itself, or the loss function around it
    op: str | None = None
    location: str | None = None
    by_hand: bool = False  # in the backward pass, an operation that the user wrote, and no derivative of torch's


def op_name(op: Any) -> str:
    name = op.overloadpacket.__name__.lstrip("_").removeprefix("native_")
    return "to" if name == "to_copy" else str(name)


def call_as_if_from(location: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """This is for a call that is being replayed, so that its operations keep the line on which the user made it."""
    return function(*args, **kwargs)


def users_line(*, inside_backward: bool = False) -> str | None:
    """With `inside_backward`, it takes only a line that autograd has called, as in a custom function or a hook."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        if frame.f_code is call_as_if_from.__code__:
            return frame.f_locals["location"]
        if inside_backward and frame.f_code.co_name == private.BACKWARD_ENTRY:
            return None
        frame = frame.f_back
    if not frame:
        return None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Sites:
    """This follows a step's modules, and remembers the site of each autograd node."""

    def __init__(self) -> None:
        self._running: list[str] = []
        self._by_node: dict[int, Site] = {}
        self._newest: tuple[int, Site] | None = None

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        names = {id(module): name for name, module in model.named_modules()}

        def enter(module: nn.Module, *_: Any) -> None:
            self._running.extend([names[id(module)]] if id(module) in names else [])

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in names:
                self._running.pop()

        # The hooks are global, as a Transformer layer that has one of its own leaves its fused path.
        # A GPU's backward pass would run on another thread, where autograd numbers a checkpoint's nodes afresh.
        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def current(self, op: Any, operands: list[Tensor]) -> Site:
        """A backward operation gets the site of the forward one whose derivative it is. Call it for every op."""
        node = private.current_autograd_node()
        maker = None if node is None else self._maker(node)
        # Activation checkpointing runs forward passes inside the backward one.
        if maker and not (self._running or torch.is_grad_enabled()):
            own_line = users_line(inside_backward=True)
            if own_line:
                return Site("backward", maker.module, op_name(op), own_line, by_hand=True)
            return replace(maker, phase="backward")
        module = maker.module if maker else ""
        if self._running:
            module = self._running[-1]
        site = Site("forward", module, op_name(op), users_line())
        if any(operand.requires_grad for operand in operands):
            self._claim_nodes(site)
        return site

    def _claim_nodes(self, site: Site) -> None:
        """Autograd numbers an op's node just before the op runs. Any between two ops are the earlier one's."""
        number = private.next_node_number() - 1
        if self._newest is None or number > self._newest[0]:
            if self._newest:
                self._by_node |= dict.fromkeys(range(self._newest[0] + 1, number), self._newest[1])
            self._by_node[number], self._newest = site, (number, site)

    def _maker(self, node: Any) -> Site:
        site = self._by_node.get(private.node_number(node))
        if site:
            return site
        return Site("backward", "", node.name())
