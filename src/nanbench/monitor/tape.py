"""What it takes to run an update again, though the script has no `loss_fn`.

A node is a call of an outermost module, or a call outside any module on something that one has made. It keeps the
tensors that came from elsewhere, such as the batch, and only points at those that other nodes made. It lives no longer
than what it made.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.diagnosis.sites import users_line
from nanbench.diagnosis.snapshot import Snapshot, may_remember
from nanbench.diagnosis.state import random_state
from nanbench.monitor.provenance import Drawn, Made, Provenance
from nanbench.monitor.ranks import Ranks, is_parallel
from nanbench.precision import emulation
from nanbench.precision.nested import map_tensors, tensors_in

_MOST_NODES, _MOST_CALLS_WITHOUT_GRADIENT, _UPDATES_KEPT = 20_000, 32, 3
_COPIED_UP_TO = 2**20  # elements, outside modules. A larger operand is likely a data set or a table, and stays as it is
_LOOKED_UP_EVERY = 64  # updates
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
    made: Made | None
    carried: bool  # from an earlier update, as a recurrent state is
    untraced: bool  # it has a gradient function, but was made where the watch cannot see
    output: "Output | None" = None  # of a model without gradients, which a replay runs too while it is kept


class Output(NamedTuple):
    node: "Node"
    place: int  # among its tensors


class Parts(NamedTuple):
    """Of a module. Walking a large model at each call would cost more than all else."""

    remembering: list[nn.Module]
    weights: list[Tensor]
    wrappers: list[nn.Module]
    is_compiled: bool

    @classmethod
    def of(cls, module: nn.Module) -> "Parts":
        inside = list(module.modules())
        is_compiled = any("_orig_mod" in each._modules or getattr(each, "_compiled_call_impl", None) for each in inside)
        return cls([*filter(may_remember, inside)], [*module.parameters()], [*filter(is_parallel, inside)], is_compiled)


@dataclass(eq=False)
class Node:
    serial: int
    update: int
    callee: Callable[..., Any]
    template: Any  # the arguments, with a hole for each tensor
    sources: list[Output | Constant | nn.Parameter]
    regions: Regions
    location: str | None
    modules: list[nn.Module] = field(default_factory=list)  # the callee, and any that it is given, as a criterion is
    randomness: dict[str, Any] | None = None
    snapshot: Snapshot | None = None
    ranks: Ranks | None = None
    training: bool = True
    scale: Tensor | float | None = None  # for the multiplication by a loss scale, which a replay does itself
    unscaled: Tensor | None = None
    factor: Tensor | float | None = None  # of any multiplication that may be one
    is_learned: bool = False  # it has a gradient, or comes from something that has
    is_examined: bool = False
    expired: bool = False

    def expire(self) -> None:
        self.template, self.sources, self.snapshot, self.randomness, self.expired = None, [], None, None, True

    def ancestry(self) -> list["Node"]:
        """With itself, in the order in which they ran."""
        found, waiting = set(), [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [output.node for output in map(followed, node.sources) if output]
        return sorted(found, key=lambda node: node.serial)


def followed(source: Output | Constant | nn.Parameter) -> Output | None:
    """Features that were made long ago, or by modules without weights, count as the data that they are."""
    if not isinstance(source, Constant):
        return source if isinstance(source, Output) else None
    if source.output is None or any(node.expired for node in source.output.node.ancestry()):
        return None
    calls = [node for node in source.output.node.ancestry() if node.modules]
    return (
        source.output
        if len(calls) == 1 or any(next(node.modules[0].parameters(), None) is not None for node in calls)
        else None
    )


class Tape:
    def __init__(self) -> None:
        self.provenance, self.update = Provenance(), 0
        self.has_called = False  # a model, in the update in hand
        self._nodes: deque[ref[Node]] = deque()
        self._idle: deque[ref[Node]] = deque(maxlen=_MOST_NODES)  # without gradients
        self._idle_calls: deque[int] = deque()
        self._serials = count()
        self._outputs, self._constants = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._parts: dict[nn.Module, Parts] = {}

    def maker(self, tensor: Tensor) -> Output | None:
        found: Output | None = self._outputs.get(tensor)
        if (
            found is None
            or found.node.expired
            or (found.node.update < self.update and not tensor.requires_grad and found.node.regions.gradients)
        ):
            return None
        return found

    def parts(self, module: nn.Module) -> Parts:
        if (parts := self._parts.get(module)) is None:
            if len(self._parts) > 1024:  # made anew for each call
                self._parts.clear()
            parts = self._parts[module] = Parts.of(module)
        return parts

    def begin(self, callee: Callable[..., Any], args: Any, kwargs: Any, *, opaque: bool, random: bool) -> Node:
        """Before the call, which may write into its arguments. An `opaque` one may do so unseen."""
        sources: list[Output | Constant | nn.Parameter] = []
        regions, is_module = Regions.now(), isinstance(callee, nn.Module)

        def take(tensor: Tensor) -> Tensor:
            output = None if isinstance(tensor, nn.Parameter) else self.maker(tensor)
            if output and is_module and regions.gradients and not tensor.requires_grad and not output.node.is_learned:
                sources.append(self._constant(tensor, opaque, output))
            else:
                sources.append(tensor if isinstance(tensor, nn.Parameter) else output or self._constant(tensor, opaque))
            return _HOLE

        template = map_tensors(take, (args, kwargs))
        node = Node(next(self._serials), self.update, callee, template, sources, regions, users_line())
        node.is_learned = any(source.node.is_learned for source in sources if isinstance(source, Output))
        node.randomness = random_state() if random else None
        self._nodes.append(ref(node))
        if len(self._nodes) > _MOST_NODES:
            _expire(self._nodes.popleft())
        if isinstance(callee, nn.Module):
            node.modules = [each for each in (callee, *args, *kwargs.values()) if isinstance(each, nn.Module)]
            parts = list(map(self.parts, node.modules))
            node.training, node.snapshot = (
                callee.training,
                Snapshot(each for part in parts for each in part.remembering),
            )
            node.ranks = Ranks.of(each for part in parts for each in part.wrappers) if regions.gradients else None
        return node

    def end(self, node: Node, outputs: list[Tensor]) -> None:
        for place, tensor in enumerate(outputs):
            if not isinstance(tensor, nn.Parameter):
                self._outputs[tensor] = Output(node, place)
        if any(tensor.requires_grad for tensor in outputs):
            node.is_learned, self.has_called = True, True
            return
        # Evaluation has no update to end it, and a running total would keep all its batches.
        self._idle.extend([] if node.is_learned else [ref(node)])
        self._idle_calls.extend([node.serial] if node.modules else [])
        if len(self._idle_calls) > _MOST_CALLS_WITHOUT_GRADIENT:
            oldest = self._idle_calls.popleft()
            while self._idle and ((first := self._idle[0]()) is None or first.serial <= oldest):
                _expire(self._idle.popleft())

    def next_update(self) -> None:
        """The last few stay, as a generator's pass is needed after the discriminator's step."""
        self.update, self.has_called = self.update + 1, False
        self._constants = WeakIdKeyDictionary()
        while self._nodes and ((first := self._nodes[0]()) is None or first.update < self.update - _UPDATES_KEPT):
            _expire(self._nodes.popleft())
        if self.update < 2 or self.update % _LOOKED_UP_EVERY == 0:
            self._parts.clear()

    def _constant(self, tensor: Tensor, opaque: bool, output: Output | None = None) -> Constant:
        stamp = 0 if tensor.is_inference() else tensor._version, tensor.requires_grad
        known = self._constants.get(tensor)
        if known and known[0] == stamp and (constant := known[1]()):
            return constant
        value, carried = tensor.detach(), output is None and tensor in self._outputs
        if (opaque or tensor.numel() <= _COPIED_UP_TO) and not tensor.is_meta:
            value = value.clone()
        origin = self.provenance.drawn(tensor), self.provenance.made(tensor)
        untraced = tensor.grad_fn is not None and not carried
        constant = Constant(
            value.requires_grad_(True) if tensor.requires_grad else value, *origin, carried, untraced, output
        )
        self._constants[tensor] = stamp, ref(constant)
        return constant


def _expire(node: ref[Node]) -> None:
    if alive := node():
        alive.expire()


def outputs_of(name: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    return tensors_in(args[0] if name == "__setitem__" else result)
