"""Taping the script's calls as it makes them. Inside a module the recorder is off, so a model runs at its own speed."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass, BackwardStart, ScalesByHand, backward_pass, weighted_sum
from nanbench.capture.events import Event, Listener, Reply
from nanbench.capture.tape import Constant, Node, Output, Tape, outputs_of
from nanbench.precision.policy import no_autocast
from nanbench.torch_compat import private
from nanbench.torch_compat.nested import tensors_in
from nanbench.tracing.calls import is_real_or_complex
from nanbench.tracing.exceptions import first_line
from nanbench.tracing.graphs import weights_behind
from nanbench.tracing.weak import WeakIdSet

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
_PASSES_WALKED = 8  # after these, the graph is walked only at each power of two


@functools.cache
def _is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM.split())


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")


class Recorder(TorchFunctionMode):
    """It sees every call that the script makes outside a module, tapes it, and sends the events to the monitor."""

    def __init__(self, monitor: Listener, tape: Tape) -> None:
        super().__init__()
        self.monitor = monitor
        self.tape = tape
        self.is_busy = False
        self.is_stopped = False
        self.is_in_call = False
        self._is_loading = False
        self._thread = threading.get_ident()
        self._scales = ScalesByHand()
        self._passes = 0
        self._reached: WeakIdSet[Tensor] = WeakIdSet()  # the weights that a recent backward pass was seen to reach

    @property
    def is_listening(self) -> bool:
        is_free = not (self.is_busy or self.is_stopped) and threading.get_ident() == self._thread
        return is_free and not private.is_being_recorded()

    def stop(self) -> None:
        self.is_stopped = True

    @contextmanager
    def switched(self, *, on: bool) -> Iterator[None]:
        """Off, it also leaves torch's stack of modes: while any is there, attention leaves its fused path."""
        depth = private.function_mode_count()
        moves = on != bool(depth and private.function_mode_at(depth - 1) is self)
        was_busy = self.is_busy
        self.is_busy = not on
        if moves:
            self._move(on)
        try:
            yield
        finally:
            self.is_busy = was_busy
            if moves:
                self._move(not on)

    def _move(self, on: bool) -> None:
        if on:
            private.push_function_mode(self)
        else:
            private.pop_function_mode()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What a data set computes in this block is data, whatever computes it."""
        was_loading = self._is_loading
        self._is_loading = was_loading or self.is_listening
        try:
            yield
        finally:
            self._is_loading = was_loading

    def send(self, event: Event) -> Reply | None:
        return self.safely(self.monitor.handle, event)

    def safely(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
        """The watch's own trouble ends the watch, and never the run."""
        if self.is_stopped:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.stop()
            try:
                self.monitor.note(f"the watch has stopped, and the run goes on unwatched ({first_line(error)}).")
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
        self.is_busy = True
        try:
            return self._outside_call(name, func, args, kwargs)
        finally:
            self.is_busy = False

    def _outside_call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name == "backward":
            return self._backward(func, args, kwargs)
        if name in _READS:
            result = func(*args, **kwargs)
            self.safely(self._read, args[0] if args else None)
            return result
        operands = self.safely(tensors_in, (args, kwargs)) or []
        if self._belongs_to_the_step(name, func, operands):
            return self._taped(func, args, kwargs, opaque=False, random=_is_random(name))
        with self._observing(modules=False):
            result = func(*args, **kwargs)
        self.safely(self._note, name, func, args, kwargs, result)
        return result

    def _belongs_to_the_step(self, name: str, func: Any, operands: list[Tensor]) -> bool:
        if not operands or self._is_loading or "distributed" in (getattr(func, "__module__", None) or ""):
            return False
        takes_values = name == "detach" or getattr(func, "__self__", None) is Tensor.data or _is_in_place(name)
        if takes_values and isinstance(operands[0], nn.Parameter):
            return False  # a weight's values are written, or looked at
        tracks = torch.is_grad_enabled()
        if any((tracks and tensor.requires_grad) or self.tape.maker(tensor) for tensor in operands):
            return True
        # A target that is computed under autocast may be what fails, so a replay in fp32 must compute it again.
        is_in_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        return is_in_autocast and not takes_values and any(map(is_real_or_complex, operands))

    def _observing(self, *, modules: bool) -> AbstractContextManager[None]:
        if self._is_loading or self.is_stopped:
            return nullcontext()
        return self.monitor.observing(modules=modules)

    def _note(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = outputs_of(name, args, result)
        if outputs:
            again = None if _is_in_place(name) else functools.partial(func, *args, **kwargs)
            is_mid_step = self.tape.has_called and not self._is_loading
            self.tape.provenance.note_call(name, again, tensors_in((args, kwargs)), outputs, is_mid_step)

    def opaque_call(self, callee: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a module, a custom autograd function or a compiled one. `run` makes the call that `callee` names."""
        with self.switched(on=False):
            if self._is_loading:
                result = run(*args, **kwargs)
                self.safely(self._note, type(callee).__name__, run, args, kwargs, result)
                return result
            self.is_in_call = True
            try:
                return self._taped(callee, args, kwargs, opaque=True, random=True, run=run)
            finally:
                self.is_in_call = False

    def _begin(self, callee: Any, args: Any, kwargs: Any, *, opaque: bool, random: bool) -> Node:
        if isinstance(callee, nn.Module) and not self._is_from_a_model(args, kwargs):
            self.monitor.handle(events.NewPass())  # before the snapshot, as a mend may put state back
        node = self.tape.begin(callee, args, kwargs, opaque=opaque, random=random)
        if node.is_model_call:
            self.monitor.handle(forward_event(node, self.tape))
        else:
            self._scales.note(node, args)
        return node

    def _is_from_a_model(self, args: Any, kwargs: Any) -> bool:
        outputs = filter(None, map(self.tape.maker, tensors_in((args, kwargs))))
        return any(output.node.is_learned or output.node.is_model_call for output in outputs)

    def _taped(self, callee: Any, args: Any, kwargs: Any, *, opaque: bool, random: bool, run: Any = None) -> Any:
        node = self.safely(self._begin, callee, args, kwargs, opaque=opaque, random=random)
        try:
            with self._observing(modules=opaque) if torch.is_grad_enabled() or not opaque else nullcontext():
                result = (run or callee)(*args, **kwargs)
        except Exception as error:
            if not (node and self.send(events.Raised(error, node)) is Reply.CALL_AGAIN):
                raise
        else:
            if node:
                self.safely(self._returned, node, args, result)
            return result
        return self._taped(callee, args, kwargs, opaque=opaque, random=random, run=run)

    def _returned(self, node: Node, args: Any, result: Any) -> None:
        outputs = outputs_of(node.name, args, result)
        self.tape.end(node, outputs)
        if node.has_weights and not (node.autocast.gradients and node.training):
            floating = [place for place, each in enumerate(outputs) if _is_plain_floating(each)]
            # A single number after the first output is a metric.
            for place in (place for place in floating[:2] if place == floating[0] or outputs[place].dim()):
                self.monitor.handle(events.Evaluated(Output(node, place), outputs[place]))

    def _read(self, tensor: Any) -> None:
        is_number = isinstance(tensor, Tensor) and tensor.numel() == 1 and tensor.is_floating_point()
        output = self.tape.maker(tensor) if is_number else None
        if output and output.node.scale is None:
            self.monitor.handle(events.Read(output, tensor))

    def scaled(self, loss: Any, result: Any, scale: Tensor) -> None:
        """A GradScaler has multiplied the loss."""
        if isinstance(loss, Tensor) and self.tape.maker(loss):
            node = self.tape.begin(weighted_sum, (loss,), {}, opaque=False, random=False)
            node.scale = scale.clone()
            node.unscaled = loss.detach().sum()
            self.tape.end(node, [result])

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        backward = self.safely(self._backward_pass, args, kwargs)
        if backward is None:
            return func(*args, **kwargs)
        leaves_autocast = self.send(events.BackwardStarts(backward)) is Reply.LEAVE_AUTOCAST
        try:
            with no_autocast() if leaves_autocast else nullcontext(), self._observing(modules=False):
                result = func(*args, **kwargs)
        except Exception as error:
            if backward.start:
                self.send(events.Raised(error, *backward.start.output, backward.start))
            raise
        self.send(events.Backward(backward))
        return result

    def _backward_pass(self, args: Any, kwargs: Any) -> BackwardPass | None:
        tensors = tensors_in(args[0])
        if not tensors:
            return None
        loss = tensors[0]
        given = kwargs.get("gradient", kwargs.get("grad_tensors"))
        if given is not None or len(tensors) > 1 or not self.tape.maker(loss):
            gradients = list(given) if isinstance(given, list | tuple) else [given] * len(tensors)
            with torch.enable_grad():
                loss = self._taped(weighted_sum, (tensors, gradients), {}, opaque=False, random=False)
        output = self.tape.maker(loss)
        assert output
        return backward_pass(output, loss, functools.partial(self._weights_of, loss), self._scales)

    def _weights_of(self, loss: Tensor, start: BackwardStart) -> list[Tensor]:
        modules = [module for call in start.calls for module in call.modules]
        weights = [weight for module in modules for weight in self.tape.parts(module).weights]
        weights += [weight for node in start.nodes for weight in node.weights]
        if weights:
            return list({id(weight): weight for weight in weights}.values())
        # A criterion may reach its model by no argument.
        self._passes += 1
        if self._passes < _PASSES_WALKED or self._passes & (self._passes - 1) == 0 or not self._reached:
            self._reached.update(weights_behind(loss))
        return list(self._reached)


def forward_event(node: Node, tape: Tape, step: int | None = None) -> events.Forward:
    parts = list(map(tape.parts, node.modules))
    sizes = (source.value.numel() for source in node.sources if isinstance(source, Constant))
    return events.Forward(
        weights=parts[0].weights,
        input_size=max(sizes, default=0),
        call=node,
        has_gradients=node.autocast.gradients,
        is_compiled=any(part.is_compiled for part in parts),
        step=step,
    )


def _is_plain_floating(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_real_or_complex(tensor) and tensor.numel() > 0
