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

from nanbench.capture.provenance import BatchSource, Provenance, TensorOrigin
from nanbench.capture.ranks import Ranks
from nanbench.precision import emulation
from nanbench.torch_compat import private
from nanbench.torch_compat.nested import map_tensors, tensors_in
from nanbench.torch_compat.sharding import is_parallel
from nanbench.tracing.sites import users_line
from nanbench.tracing.snapshot import Snapshot, may_remember
from nanbench.tracing.state import random_state
from nanbench.tracing.weak import ModuleReference, WeakList, holds_weights

_MOST_NODES = 20_000
_MOST_CALLS_WITHOUT_GRADIENT = 32
_UPDATES_KEPT = 3
_MOST_BYTES = 96 * 2**20  # of copies, unless so many of the largest calls need more
_LARGEST_CALLS_KEPT = 8
_COPIED_UP_TO = 2**20  # elements, outside modules. A larger operand is likely a data set or a table, and stays as it is
_LOOKED_UP_EVERY = 64  # updates
_DEVICES = ("cpu", "cuda")
_HOLE = torch.empty(0)


class AutocastState(NamedTuple):
    """This is the arithmetic in which a call was made."""

    dtypes: tuple[torch.dtype | None, ...]  # of autocast, by device
    emulated: bool
    gradients: bool

    @classmethod
    def now(cls) -> "AutocastState":
        dtypes = tuple(torch.get_autocast_dtype(name) if torch.is_autocast_enabled(name) else None for name in _DEVICES)
        return cls(dtypes, emulation.is_emulating(), torch.is_grad_enabled())

    @property
    def device(self) -> str | None:
        """This is the device whose switch turns the casts off."""
        if self.dtypes[1]:
            return "cuda"
        return "cpu" if self.dtypes[0] and not self.emulated else None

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
    """This is a tensor that came from outside the tape, as a batch does."""

    value: Tensor
    drawn: BatchSource | None
    made: TensorOrigin | None
    carried: bool  # from an earlier update, as a recurrent state is
    untraced: bool  # it has a gradient function, but was made where the watch cannot see
    is_from_half: bool  # it was computed in half precision, where a replay does not reach
    output: "Output | None" = None  # of a call without gradients, which a replay makes too while it is kept


class Output(NamedTuple):
    """This is one tensor that a call gave."""

    node: "Node"
    place: int  # among its tensors


class Weight(NamedTuple):
    """This is a weight that a call outside any module was given."""

    reference: "ref[nn.Parameter]"


Source = Output | Constant | Weight


class Parts(NamedTuple):
    """These are what the watch needs of a module. Walking a large model at each call would cost more than all else."""

    remembering: WeakList[nn.Module]
    weights: WeakList[Tensor]
    wrappers: WeakList[nn.Module]
    is_compiled: bool
    reference: ModuleReference | None  # None for a module without weights, which that would keep alive

    @classmethod
    def of(cls, module: nn.Module) -> "Parts":
        inside = list(module.modules())
        return cls(
            remembering=WeakList(filter(may_remember, inside)),
            weights=WeakList(module.parameters()),
            wrappers=WeakList(filter(is_parallel, inside)),
            is_compiled=any(map(private.is_compiled, inside)),
            reference=ModuleReference(module, has_weights=True) if holds_weights(module) else None,
        )


@dataclass(eq=False)
class Node:
    """This is one call. It has expired once it can no longer be made again."""

    serial: int
    update: int
    name: str
    function: Callable[..., Any] | None  # None for a call of a module, which is the first of `modules`
    template: Any  # the arguments, with a hole for each tensor
    sources: list[Source]
    autocast: AutocastState
    location: str | None
    references: list[ModuleReference] = field(default_factory=list)
    is_model_call: bool = False
    randomness: dict[str, Any] | None = None
    snapshot: Snapshot | None = None
    ranks: Ranks | None = None
    training: bool = True
    scale: Tensor | float | None = None  # for the multiplication by a loss scale, which a replay does itself
    unscaled: Tensor | None = None
    factor: Tensor | float | None = None  # of any multiplication that may be one
    is_learned: bool = False  # it has a gradient, or comes from something that has
    has_weights: bool = False
    nbytes: int = 0  # of the copies that it keeps
    expired: bool = False

    @property
    def modules(self) -> list[nn.Module]:
        """These are the module that was called, and any that it was given, as a criterion is given its model."""
        return [module for reference in self.references if (module := reference()) is not None]

    @property
    def callee(self) -> Callable[..., Any]:
        if self.expired or len(self.modules) < len(self.references):
            raise RuntimeError("the watch no longer holds one of its calls")
        return self.function or self.modules[0]

    @property
    def weights(self) -> list[Tensor]:
        """These are the weights that it was given as arguments."""
        found = (source.reference() for source in self.sources if isinstance(source, Weight))
        return [weight for weight in found if weight is not None]

    def expire(self) -> None:
        self.template = self.function = self.snapshot = self.randomness = None
        self.sources = []
        self.references = []
        self.nbytes = 0
        self.expired = True

    def ancestry(self) -> list["Node"]:
        """Gives it with all that led to it, in the order in which they ran."""
        found = set()
        waiting = [self]
        while waiting:
            node = waiting.pop()
            if node not in found:
                found.add(node)
                waiting += [output.node for output in map(followed, node.sources) if output]
        return sorted(found, key=lambda node: node.serial)


def followed(source: Source) -> Output | None:
    """Features that were made long ago count as the data that they are."""
    if not isinstance(source, Constant):
        return source if isinstance(source, Output) else None
    if source.output is None or any(node.expired for node in source.output.node.ancestry()):
        return None
    return source.output


class Tape:
    """It notes each call, and lets the oldest expire: by their age, by their count and by their bytes."""

    def __init__(self) -> None:
        self.provenance = Provenance()
        self.update = 0
        self.has_called = False  # a model, in the update in hand
        self._nodes: deque[ref[Node]] = deque()
        self._idle: deque[ref[Node]] = deque(maxlen=_MOST_NODES)  # without gradients
        self._idle_calls: deque[int] = deque()
        self._serials = count()
        self._outputs = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()
        self._parts = WeakIdKeyDictionary()
        self._bytes = 0  # an upper bound, as nodes also go with their tensors
        self._most_bytes = _MOST_BYTES

    def maker(self, tensor: Tensor) -> Output | None:
        found: Output | None = self._outputs.get(tensor)
        if found is None or found.node.expired:
            return None
        is_carried = found.node.update < self.update and not tensor.requires_grad and found.node.autocast.gradients
        return None if is_carried else found

    def parts(self, module: nn.Module) -> Parts:
        parts = self._parts.get(module)
        if parts is None:
            parts = self._parts[module] = Parts.of(module)
        return parts

    def begin(self, callee: Callable[..., Any], args: Any, kwargs: Any, *, opaque: bool, random: bool) -> Node:
        """Call it before the call, which may write into its arguments. An `opaque` one may do so unseen."""
        sources: list[Source] = []
        autocast = AutocastState.now()
        is_module = isinstance(callee, nn.Module)

        def take(tensor: Tensor) -> Tensor:
            sources.append(self._source(tensor, opaque=opaque, is_trained_on=is_module and autocast.gradients))
            return _HOLE

        template = map_tensors(take, (args, kwargs))
        name = type(callee).__name__ if is_module else getattr(callee, "__name__", "a call")
        function = None if is_module else callee
        node = Node(next(self._serials), self.update, name, function, template, sources, autocast, users_line())
        node.is_learned = any(source.node.is_learned for source in sources if isinstance(source, Output))
        node.randomness = random_state() if random else None
        node.nbytes = sum(_bytes_copied(source.value, opaque) for source in sources if isinstance(source, Constant))
        if is_module:
            self.note_modules(node, [each for each in (callee, *args, *kwargs.values()) if isinstance(each, nn.Module)])
        self._keep(node)
        return node

    def note_modules(self, node: Node, modules: list[nn.Module]) -> None:
        """Makes the node a call of these modules, and keeps what they hold now."""
        parts = list(map(self.parts, modules))
        node.is_model_call = True
        node.references = [
            part.reference or ModuleReference(module, has_weights=False)
            for module, part in zip(modules, parts, strict=True)
        ]
        node.has_weights = parts[0].reference is not None
        node.training = modules[0].training
        node.snapshot = Snapshot(each for part in parts for each in part.remembering)
        node.nbytes += node.snapshot.nbytes
        if node.autocast.gradients:
            node.ranks = Ranks.of(each for part in parts for each in part.wrappers)

    def _source(self, tensor: Tensor, *, opaque: bool, is_trained_on: bool) -> Source:
        if isinstance(tensor, nn.Parameter):
            return Weight(ref(tensor))
        output = self.maker(tensor)
        if output and is_trained_on and not tensor.requires_grad and not output.node.is_learned:
            return self._constant(tensor, opaque, output)
        return output or self._constant(tensor, opaque)

    def _keep(self, node: Node) -> None:
        self._nodes.append(ref(node))
        if len(self._nodes) > _MOST_NODES:
            _expire(self._nodes.popleft())
        self._bytes += node.nbytes
        self._most_bytes = max(self._most_bytes, _LARGEST_CALLS_KEPT * node.nbytes)
        if self._bytes > self._most_bytes:
            alive = [each for reference in self._nodes if (each := reference()) and not each.expired]
            self._nodes = deque(map(ref, alive))
            self._bytes = sum(each.nbytes for each in alive)
            for oldest in alive:
                if self._bytes <= self._most_bytes:
                    break
                self._bytes -= oldest.nbytes
                oldest.expire()

    def end(self, node: Node, outputs: list[Tensor]) -> None:
        for place, tensor in enumerate(outputs):
            if not isinstance(tensor, nn.Parameter):
                self._outputs[tensor] = Output(node, place)
        if any(tensor.requires_grad for tensor in outputs):
            node.is_learned = self.has_called = True
            return
        # Evaluation has no update to end it, and a running total would keep all its batches.
        if not node.is_learned:
            self._idle.append(ref(node))
        if node.is_model_call:
            self._idle_calls.append(node.serial)
        if len(self._idle_calls) > _MOST_CALLS_WITHOUT_GRADIENT:
            oldest = self._idle_calls.popleft()
            while self._idle and ((first := self._idle[0]()) is None or first.serial <= oldest):
                _expire(self._idle.popleft())

    def next_update(self) -> None:
        """The last few stay, as a generator's pass is needed after the discriminator's step."""
        self.update += 1
        self.has_called = False
        self._constants = WeakIdKeyDictionary()
        while self._nodes and ((first := self._nodes[0]()) is None or first.update < self.update - _UPDATES_KEPT):
            _expire(self._nodes.popleft())
        if self.update < 2 or self.update % _LOOKED_UP_EVERY == 0:
            self._parts.clear()

    def _constant(self, tensor: Tensor, opaque: bool, output: Output | None = None) -> Constant:
        stamp = private.version_of(tensor), tensor.requires_grad
        known = self._constants.get(tensor)
        if known and known[0] == stamp and (constant := known[1]()):
            return constant
        value = tensor.detach().clone() if _bytes_copied(tensor, opaque) else tensor.detach()
        carried = output is None and tensor in self._outputs
        constant = Constant(
            value=value.requires_grad_(True) if tensor.requires_grad else value,
            drawn=self.provenance.drawn(tensor),
            made=self.provenance.made(tensor),
            carried=carried,
            untraced=tensor.grad_fn is not None and not carried,
            is_from_half=self.provenance.is_from_half(tensor),
            output=output,
        )
        self._constants[tensor] = stamp, ref(constant)
        return constant


def _bytes_copied(tensor: Tensor, opaque: bool) -> int:
    is_copied = (opaque or tensor.numel() <= _COPIED_UP_TO) and not tensor.is_meta
    return tensor.numel() * tensor.element_size() if is_copied else 0


def _expire(node: ref[Node]) -> None:
    alive = node()
    if alive:
        alive.expire()


def outputs_of(name: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    return tensors_in(args[0] if name == "__setitem__" else result)
