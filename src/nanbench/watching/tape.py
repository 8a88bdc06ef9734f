"""What it takes to run an update again, though the script has no `loss_fn`.

A node is a call of an outermost module, or a call outside any module on something that one has made. It keeps the
tensors that came from elsewhere, such as the batch, and only points at those that other nodes made.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.diagnosis.sites import users_line
from nanbench.diagnosis.state import random_state
from nanbench.precision import emulation
from nanbench.precision.nested import map_tensors, tensors_in
from nanbench.watching.provenance import Birth, Drawn, Provenance

MOST_NODES, MOST_CALLS_WITHOUT_GRADIENT = 20_000, 32
_COPIED_UP_TO = 2**20  # elements, outside modules. A larger operand is likely a data set or a table, and stays as it is
_DEVICES = ("cpu", "cuda")
_HOLE = torch.empty(0)


class Regions(NamedTuple):
    """The arithmetic in which a call was made."""

    dtypes: tuple[torch.dtype | None, ...]  # of autocast, by device
    emulated: bool
    gradients: bool

    @classmethod
    def now(cls) -> "Regions":
        dtypes = tuple(torch.get_autocast_dtype(name) if torch.is_autocast_enabled(name) else None for name in _DEVICES)
        return cls(dtypes, emulation.is_emulating(), torch.is_grad_enabled())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.emulated and self.dtypes[0]:
                stack.enter_context(emulation.emulate(self.dtypes[0], cast=self.dtypes[1] is not None))
            for name, dtype in zip(_DEVICES, self.dtypes, strict=True):
                if dtype and (name == "cpu" or torch.cuda.is_available()):
                    stack.enter_context(torch.autocast(name, dtype))
            yield


@dataclass(eq=False)
class Constant:
    value: Tensor
    drawn: Drawn | None
    birth: Birth | None
    carried: bool  # from an earlier update, as a recurrent state is
    untraced: bool  # it has a gradient function, but was made where the watch cannot see


class Output(NamedTuple):
    node: "Node"
    place: int  # among its tensors


class Snapshot(NamedTuple):
    table: dict[str, Any]
    name: str
    before: Tensor


@dataclass(eq=False)
class Node:
    serial: int
    update: int
    callee: Callable[..., Any]
    template: Any  # the arguments, with a hole for each tensor
    sources: list[Output | Constant | nn.Parameter]
    regions: Regions
    location: str | None
    randomness: dict[str, Any] | None = None
    buffers: list[Snapshot] = field(default_factory=list)
    training: bool = True
    loss_scale: Tensor | None = None  # for a scaler's multiplication, which a replay does itself
    expired: bool = False

    def expire(self) -> None:
        self.template, self.sources, self.buffers, self.randomness, self.expired = None, [], [], None, True

    def ancestry(self) -> list["Node"]:
        """With itself, in the order in which they ran."""
        found, waiting = set(), [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [source.node for source in node.sources if isinstance(source, Output)]
        return sorted(found, key=lambda node: node.serial)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tape:
    def __init__(self) -> None:
        self.provenance, self.update = Provenance(), 0
        self._nodes: deque[Node] = deque()
        self._idle_calls: deque[Node] = deque()
        self._idle: deque[Node] = deque(maxlen=MOST_NODES)
        self._serials = count()
        self._outputs, self._constants = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._tables: WeakKeyDictionary[nn.Module, tuple[int, list[dict[str, Any]]]] = WeakKeyDictionary()

    def maker(self, tensor: Tensor) -> Output | None:
        found = self._outputs.get(tensor)
        return None if found is None or found.node.expired else found

    def module_calls(self) -> list[Node]:
        """Those of the update in hand."""
        return [node for node in self._nodes if node.update == self.update and isinstance(node.callee, nn.Module)]

    def begin(self, callee: Callable[..., Any], args: Any, kwargs: Any, *, opaque: bool, random: bool) -> Node:
        """Before the call, which may write into its arguments. An `opaque` one may do so unseen."""
        sources: list[Output | Constant | nn.Parameter] = []

        def take(tensor: Tensor) -> Tensor:
            sources.append(
                tensor if isinstance(tensor, nn.Parameter) else self.maker(tensor) or self._constant(tensor, opaque)
            )
            return _HOLE

        template, regions = map_tensors(take, (args, kwargs)), Regions.now()
        node = Node(next(self._serials), self.update, callee, template, sources, regions, users_line())
        node.randomness = random_state() if random else None
        self._nodes.append(node)
        if len(self._nodes) > MOST_NODES:
            self._nodes.popleft().expire()
        if isinstance(callee, nn.Module):
            node.training, node.buffers = callee.training, self._snapshot(callee)
        elif not regions.gradients:
            self._idle.append(node)
        return node

    def end(self, node: Node, outputs: list[Tensor]) -> None:
        for place, tensor in enumerate(outputs):
            if not isinstance(tensor, nn.Parameter):
                self._outputs[tensor] = Output(node, place)
        if isinstance(node.callee, nn.Module) and not any(tensor.requires_grad for tensor in outputs):
            self._idle_calls.append(node)  # evaluation has no update to end it
            if len(self._idle_calls) > MOST_CALLS_WITHOUT_GRADIENT:
                self._forget(self._idle_calls.popleft())

    def _forget(self, call: Node) -> None:
        """With the calls outside modules that came before it and had no gradient, which hold its batch too."""
        call.expire()
        while self._idle and self._idle[0].serial < call.serial:
            self._idle.popleft().expire()

    def next_update(self, kept: int) -> None:
        """The last `kept` stay, as a generator's pass is needed after the discriminator's step."""
        self.update += 1
        while self._nodes and self._nodes[0].update < self.update - kept:
            self._nodes.popleft().expire()
        while self._idle and self._idle[0].expired:
            self._idle.popleft()

    def _constant(self, tensor: Tensor, opaque: bool) -> Constant:
        stamp = self.update, _version(tensor), tensor.requires_grad
        known = self._constants.get(tensor)
        if known and known[0] == stamp:
            return known[1]
        value, carried = tensor.detach(), tensor in self._outputs
        if (opaque or tensor.numel() <= _COPIED_UP_TO) and not tensor.is_meta:
            value = value.clone()
        origin = self.provenance.drawn(tensor), self.provenance.birth(tensor)
        untraced = tensor.grad_fn is not None and not carried
        constant = Constant(value.requires_grad_(True) if tensor.requires_grad else value, *origin, carried, untraced)
        self._constants[tensor] = stamp, constant
        return constant

    def _snapshot(self, module: nn.Module) -> list[Snapshot]:
        """The tables are looked up only now and then: walking a large model costs more than copying its buffers."""
        looked_up, tables = self._tables.get(module, (-1, []))
        if looked_up != self.update // 64 or not self.update:
            owners = (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))
            tables = [owner._buffers for owner in owners if owner._buffers]
            self._tables[module] = self.update // 64, tables
        return [
            Snapshot(table, name, buffer.detach().clone())
            for table in tables
            for name, buffer in table.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]


def outputs_of(name: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    return tensors_in(args[0] if name == "__setitem__" else result)
