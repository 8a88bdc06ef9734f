"""Taping the script's calls as it makes them. Inside a module the recorder is off, so a model runs at its own speed."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanbench.diagnosis.calls import is_real_or_complex
from nanbench.diagnosis.exceptions import first_line
from nanbench.monitor.monitor import Pass
from nanbench.monitor.roots import Root, ScalesByHand, root_of, weighted_sum
from nanbench.monitor.session import Session
from nanbench.monitor.tape import Node, Output, outputs_of
from nanbench.precision.nested import tensors_in
from nanbench.precision.policy import no_autocast

T = TypeVar("T")
_VIEWS = ("T", "mT", "H", "mH", "data", "real", "imag")
_READS = frozenset(("item", "__float__", "__format__", "isfinite", "isnan", "isinf", "tolist"))
_WITHOUT_TENSORS = frozenset(
    "__set__ __bool__ __len__ __int__ __index__ __repr__ __hash__ __array__ __deepcopy__ __reduce_ex__ size dim numel "  # noqa: SIM905
    "numpy stride is_floating_point is_complex is_contiguous data_ptr element_size untyped_storage register_hook "
    "_set_grad_enabled _has_compatible_shallow_copy_type".split()
)
_IN_PLACE = frozenset(("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"))
_RANDOM = "rand dropout normal bernoulli uniform gumbel multinomial exponential attention sample gamma"
_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


@functools.cache
def _is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM.split())


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")


def is_being_recorded() -> bool:
    """By a tracer, a transform or a CUDA graph, which would record the watch's own work too, or fail on it."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._functorch.maybe_current_level() is not None
        or any(map(torch._C._get_dispatch_mode, _TRACERS))
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


class Recorder(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.tape, self._monitor = session, session.tape, session.monitor
        self.busy = self.broken = self.in_call = self.is_loading = False
        self._thread, self._scales = threading.get_ident(), ScalesByHand()

    @property
    def is_listening(self) -> bool:
        return not (self.busy or self.broken) and threading.get_ident() == self._thread and not is_being_recorded()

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
                self.session.responder.reporter.note(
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
        is_attribute = name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS
        if name in _WITHOUT_TENSORS or is_attribute or not self.is_listening:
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
            result = func(*args, **kwargs)
            self.safely(self._read, args[0] if args else None)
            return result
        operands, tracks = self.safely(tensors_in, (args, kwargs)) or [], torch.is_grad_enabled()
        is_live = any((tracks and tensor.requires_grad) or self.tape.maker(tensor) for tensor in operands)
        takes_values = name == "detach" or getattr(func, "__self__", None) is Tensor.data or _is_in_place(name)
        if takes_values and operands and isinstance(operands[0], nn.Parameter):
            is_live = False  # a weight's values are written, or looked at
        if is_live and not self.is_loading and "distributed" not in (getattr(func, "__module__", None) or ""):
            return self._taped(func, args, kwargs, opaque=False, random=_is_random(name))
        with self._observing(modules=False):
            result = func(*args, **kwargs)
        self.safely(self._note, name, func, args, kwargs, operands, result)
        return result

    def _observing(self, *, modules: bool) -> AbstractContextManager[None]:
        return nullcontext() if self.is_loading or self.broken else self._monitor.observing(modules=modules)

    def _note(self, name: str, func: Any, args: Any, kwargs: Any, operands: list[Tensor], result: Any) -> None:
        if outputs := outputs_of(name, args, result):
            again = None if _is_in_place(name) else functools.partial(func, *args, **kwargs)
            self.tape.provenance.note_call(name, again, operands, outputs, self.tape.has_called and not self.is_loading)

    def opaque_call(self, callee: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Of a module, a custom autograd function or a compiled one. `run` makes the call that `callee` stands for."""
        with self.switched(on=False):
            if self.is_loading:  # features are data, whatever computes them
                result = run(*args, **kwargs)
                self.safely(
                    lambda: self._note(type(callee).__name__, run, args, kwargs, tensors_in((args, kwargs)), result)
                )
                return result
            self.in_call = True
            try:
                return self._taped(callee, args, kwargs, opaque=True, random=True, run=run)
            finally:
                self.in_call = False

    def _begin(self, callee: Any, args: Any, kwargs: Any, *, opaque: bool, random: bool) -> Node:
        if isinstance(callee, nn.Module) and not any(map(self.tape.maker, tensors_in((args, kwargs)))):
            self.session.before_call()
        node = self.tape.begin(callee, args, kwargs, opaque=opaque, random=random)
        if node.modules:
            self.session.calling(node)
        else:
            self._scales.note(node, args)
        return node

    def _taped(self, callee: Any, args: Any, kwargs: Any, *, opaque: bool, random: bool, run: Any = None) -> Any:
        node = self.safely(self._begin, callee, args, kwargs, opaque=opaque, random=random)
        try:
            with self._observing(modules=opaque) if torch.is_grad_enabled() or not opaque else nullcontext():
                result = (run or callee)(*args, **kwargs)
        except Exception as error:
            if not (node and self.safely(self.session.raised, error, node)):
                raise
        else:
            if node:
                self.safely(self._returned, node, args, result)
            return result
        return self._taped(callee, args, kwargs, opaque=opaque, random=random, run=run)  # it has been mended

    def _returned(self, node: Node, args: Any, result: Any) -> None:
        outputs = outputs_of(getattr(node.callee, "__name__", ""), args, result)
        self.tape.end(node, outputs)
        if node.modules and not node.regions.gradients:
            # No backward pass will show it. NaN in a few places may be padding, masked later; a whole row is not.
            floating = [
                place
                for place, each in enumerate(outputs)
                if is_real_or_complex(each) and type(each) is Tensor and each.numel()
            ]
            for place in floating[:2]:
                rows = torch.atleast_1d(outputs[place]).isnan()
                self._monitor.readings.send(
                    functools.partial(self._evaluated, Output(node, place)), rows.reshape(len(rows), -1).all(1).any()
                )
            self._monitor.readings.read()

    def _evaluated(self, output: Output, has_nan_row: bool) -> None:
        if has_nan_row and not output.node.expired:
            self.session.saw(output)

    def _read(self, tensor: Any) -> None:
        """Beside a training pass only a loss counts, and not a metric."""
        is_number = isinstance(tensor, Tensor) and tensor.numel() == 1 and tensor.is_floating_point()
        if is_number and (output := self.tape.maker(tensor)) and output.node.scale is None:
            self._monitor.readings.send(
                functools.partial(self._was_read, output, tensor.requires_grad), tensor.reshape(())
            )
        self._monitor.readings.read()

    def _was_read(self, output: Output, is_loss: bool, value: float) -> None:
        if math.isnan(value) or value == math.inf:
            calls = [node for node in output.node.ancestry() if node.modules]
            if is_loss or (calls and not any(node.regions.gradients for node in calls)):
                self.session.saw(output)

    def scaled(self, loss: Any, result: Any, scale: Tensor) -> None:
        if isinstance(loss, Tensor) and self.tape.maker(loss):
            node = self.tape.begin(weighted_sum, (loss,), {}, opaque=False, random=False)
            node.scale, node.unscaled = scale.clone(), loss.detach().sum()
            self.tape.end(node, [result])

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        root, one = self.safely(self._before_backward, args, kwargs) or (None, None)
        try:
            with (
                no_autocast() if self.session.responder.mender.backward_outside else nullcontext(),
                self._observing(modules=False),
            ):
                result = func(*args, **kwargs)
        except Exception as error:
            if root:
                self.safely(self.session.raised, error, *root.output, root)
            raise
        if root and one:
            self.safely(self.session.after_backward, root, one)
        return result

    def _before_backward(self, args: Any, kwargs: Any) -> tuple[Root, Pass] | None:
        tensors, given = tensors_in(args[0]), kwargs.get("gradient", kwargs.get("grad_tensors"))
        if not tensors:
            return None
        loss = tensors[0]
        if given is not None or len(tensors) > 1 or not self.tape.maker(loss):
            gradients = list(given) if isinstance(given, list | tuple) else [given] * len(tensors)
            with torch.enable_grad():
                loss = self._taped(weighted_sum, (tensors, gradients), {}, opaque=False, random=False)
        output = self.tape.maker(loss)
        assert output
        root = root_of(output, loss, self._scales)
        return root, self.session.before_backward(root, loss)
