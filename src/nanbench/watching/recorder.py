"""Taping the script's calls as it makes them. Inside a module the recorder is off, so a model runs at its own speed."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanbench.diagnosis.exceptions import first_line, may_be_numerical
from nanbench.precision.nested import tensors_in
from nanbench.watching.session import Session
from nanbench.watching.tape import Node, Output, outputs_of
from nanbench.watching.triage import Root

T = TypeVar("T")
_VIEWS = ("T", "mT", "H", "mH", "data", "real", "imag")
_READS = frozenset(("item", "__float__", "__format__", "isfinite", "isnan", "isinf", "tolist"))
_WITHOUT_TENSORS = frozenset(
    "__set__ __bool__ __len__ __int__ __index__ __repr__ __hash__ __array__ __deepcopy__ __reduce_ex__ size dim numel "  # noqa: SIM905
    "numpy stride is_floating_point is_complex is_contiguous data_ptr element_size untyped_storage register_hook "
    "_set_grad_enabled _has_compatible_shallow_copy_type".split()
)
_IN_PLACE = frozenset(("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"))
_RANDOM = (
    "rand",
    "dropout",
    "normal",
    "bernoulli",
    "uniform",
    "gumbel",
    "multinomial",
    "exponential",
    "attention",
    "sample",
    "gamma",
)


@functools.cache
def _is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM)


def _weighted_sum(tensors: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """What a backward pass from several tensors, or from a given gradient, is the backward pass of."""
    pairs = zip(tensors, gradients, strict=True)
    return torch.stack(
        [(tensor if gradient is None else tensor * gradient).float().sum() for tensor, gradient in pairs]
    ).sum()


def _scale_by_hand(node: Node) -> float | None:
    """A last multiplication by a large number, or by a power of two, is a loss scale."""
    if getattr(node.callee, "__name__", "") not in ("mul", "__mul__", "__rmul__") or len(node.sources) != 1:
        return None
    factor = next((value for value in node.template[0] if isinstance(value, int | float)), 0)
    is_scale = factor >= 256 or (factor > 2 and math.log2(factor).is_integer())
    return float(factor) if is_scale and isinstance(node.sources[0], Output) else None


class Recorder(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.tape = session, session.tape
        self.busy = self.broken = self.in_call = self._has_noted = False
        self._thread = threading.get_ident()
        self._scaled: dict[Node, Tensor] = {}

    @property
    def is_listening(self) -> bool:
        return not (self.busy or self.broken) and threading.get_ident() == self._thread

    @contextmanager
    def switched(self, *, on: bool) -> Iterator[None]:
        """Off, it also leaves torch's stack of modes: while any is there, attention leaves its fused path."""
        depth = torch._C._len_torch_function_stack()
        is_top = depth and torch._C._get_function_stack_at(depth - 1) is self
        moves, was_busy, self.busy = on != bool(is_top), self.busy, not on
        if moves:
            self._move(on)
        try:
            yield
        finally:
            self.busy = was_busy
            if moves:
                self._move(not on)

    def _move(self, on: bool) -> None:
        if on:
            torch._C._push_on_torch_function_stack(self)
        else:
            torch._C._pop_torch_function_stack()

    def safely(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """The watch's own trouble ends the watch, and never the run."""
        if self.broken:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.broken = True
            try:
                self.session.reporter.note(
                    f"the watch has stopped, and the run goes on unwatched ({first_line(error)})."
                )
            except Exception as other:
                print(f"nanbench: the watch has stopped ({first_line(other)}).", file=sys.stderr)
            return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (
            name in _WITHOUT_TENSORS
            or (name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS)
            or not self.is_listening
        ):
            return func(*args, **kwargs)
        self.busy = True
        try:
            return self._outside_call(name, func, args, kwargs)
        finally:
            self.busy = False

    def _outside_call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "backward":
            return self._backward(func, args, kwargs)
        if name in _READS:
            self.safely(self._read, args[0] if args else None)
            return func(*args, **kwargs)
        operands = self.safely(tensors_in, (args, kwargs)) or []
        tracks = torch.is_grad_enabled()
        is_live = any((tracks and tensor.requires_grad) or self.tape.maker(tensor) for tensor in operands)
        if (
            args
            and isinstance(args[0], nn.Parameter)
            and (name == "detach" or getattr(func, "__self__", None) is Tensor.data)
        ):
            is_live = False  # a weight's values, taken to be written or looked at
        if is_live and "distributed" not in (getattr(func, "__module__", None) or ""):
            return self._taped(func, args, kwargs, opaque=False, random=_is_random(name))
        result, in_place = func(*args, **kwargs), name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
        outputs = self.safely(outputs_of, name, args, result)
        if outputs:
            self.safely(
                self.tape.provenance.note_call,
                name,
                functools.partial(func, *args, **kwargs),
                operands,
                outputs,
                in_place,
            )
        return result

    def opaque_call(self, callee: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Of a module, a custom autograd function or a compiled one. `run` makes the call that `callee` stands for."""
        with self.switched(on=False):
            self.in_call = True
            try:
                return self._taped(callee, args, kwargs, opaque=True, random=True, run=run)
            finally:
                self.in_call = False

    def note_hidden_step(self) -> None:
        if not self._has_noted:
            self._has_noted = True
            self.session.reporter.note(
                "the optimizer steps inside a module or a compiled function, where it is not watched."
            )

    def _taped(self, callee: Any, args: Any, kwargs: Any, *, opaque: bool, random: bool, run: Any = None) -> Any:
        node = self.safely(self.tape.begin, callee, args, kwargs, opaque=opaque, random=random)
        try:
            result = (run or callee)(*args, **kwargs)
        except Exception as error:
            if not (
                node
                and may_be_numerical(error)
                and self.safely(self.session.raised, node)
                and isinstance(callee, nn.Module)
            ):
                raise
        else:
            if node:
                self.safely(self._returned, node, args, result)
            return result
        return self._taped(callee, args, kwargs, opaque=opaque, random=random, run=run)  # it has been mended

    def _returned(self, node: Node, args: Any, result: Any) -> None:
        outputs = outputs_of(getattr(node.callee, "__name__", ""), args, result)
        self.tape.end(node, outputs)
        if isinstance(node.callee, nn.Module) and not node.regions.gradients:
            # No backward pass will show it. NaN in a few places may be padding, masked later; a whole row is not.
            floating = [
                (place, tensor)
                for place, tensor in enumerate(outputs)
                if tensor.is_floating_point() and not tensor.is_nested
            ]
            for place, tensor in floating[:2]:
                if (
                    tensor.numel()
                    and not tensor.is_meta
                    and tensor.isnan().reshape(len(tensor) if tensor.dim() else 1, -1).all(1).any()
                ):
                    return self.session.saw(Output(node, place))
        return None

    def _read(self, tensor: Any) -> None:
        """The script is waiting for this value anyway. Beside a training pass, only a loss counts, and not a metric."""
        if (
            isinstance(tensor, Tensor)
            and tensor.numel() == 1
            and tensor.is_floating_point()
            and (output := self.tape.maker(tensor))
        ):
            value = tensor.item()
            if (math.isnan(value) or value == math.inf) and output.node.loss_scale is None:
                calls = [node for node in output.node.ancestry() if isinstance(node.callee, nn.Module)]
                if tensor.requires_grad or (calls and not any(node.regions.gradients for node in calls)):
                    self.session.saw(output)

    def scaled(self, loss: Any, result: Any, scale: Tensor) -> None:
        if isinstance(loss, Tensor) and self.tape.maker(loss):
            node = self.tape.begin(_weighted_sum, (loss,), {}, opaque=False, random=False)
            node.loss_scale, self._scaled = scale.clone(), {node: loss.detach()}
            self.tape.end(node, [result])

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        root = self.safely(self._root, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if root and may_be_numerical(error):
                self.safely(self.session.raised, *root.output, backward=True)
            raise
        self.safely(self.session.backward, root)
        return result

    def _root(self, args: Any, kwargs: Any) -> Root | None:
        tensors, given = tensors_in(args[0]), kwargs.get("gradient", kwargs.get("grad_tensors"))
        if not tensors or not all(map(self.tape.maker, tensors)):
            return None
        if given is not None or len(tensors) > 1:
            gradients = list(given) if isinstance(given, list | tuple) else [given] * len(tensors)
            tensors = [self._taped(_weighted_sum, (tensors, gradients), {}, opaque=False, random=False)]
        output, loss = self.tape.maker(tensors[0]), tensors[0].detach()
        assert output
        if scaled := next(
            (node for node in self._scaled if node is output.node or node in output.node.ancestry()), None
        ):
            return Root(output, self._scaled[scaled], scaled.loss_scale)
        if scale := _scale_by_hand(output.node):
            (source,) = output.node.sources
            assert isinstance(source, Output)
            return Root(source, loss.masked_fill(loss.isinf(), 0), scale)  # the product alone may overflow
        return Root(output, loss, None)
