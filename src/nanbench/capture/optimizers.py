"""Seeing each optimizer's step, and leaving one out where --mend has dropped the update."""

import functools
import gc
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.optim import Optimizer

from nanbench.capture import events
from nanbench.capture.recorder import Recorder
from nanbench.torch_compat import private
from nanbench.torch_compat.patches import wrap
from nanbench.tracing.sites import users_line
from nanbench.tracing.weak import WeakIdSet


class _DroppedError(Exception):
    """It leaves an optimizer's step from inside its closure."""


class OptimizerHooks:
    """It wraps the step of each kind of optimizer, when the first of that kind appears."""

    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder = recorder
        self._stack = stack
        self._kinds: set[type] = set()
        self._known: WeakIdSet[Optimizer] = WeakIdSet()

    def install(self) -> None:
        wrap(self._stack, "torch.optim:Optimizer.__init__", self._constructor)
        # In a notebook, an optimizer may be older than the watch.
        for each in gc.get_objects():
            if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
                self._know(each)

    def _constructor(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def construct(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(optimizer, *args, **kwargs)
            self._know(optimizer)

        return construct

    def _know(self, optimizer: Optimizer) -> None:
        self._known.update([optimizer])
        self._recorder.send(events.NewOptimizer(optimizer))
        if type(optimizer) not in self._kinds:
            self._kinds.add(type(optimizer))
            wrap(self._stack, "torch.optim:Optimizer.step", self._watched_step, subclass=type(optimizer))
        own_step = vars(optimizer).get("step")
        if own_step is not None:  # a scheduler has wrapped the class's step, as it was before the watch
            watched = self._watched_step(lambda _optimizer, /, *args, **kwargs: own_step(*args, **kwargs))
            self._stack.callback(vars(optimizer).update, step=own_step)
            vars(optimizer)["step"] = functools.wraps(own_step)(functools.partial(watched, optimizer))

    def _watched_step(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        recorder = self._recorder
        closure_place = _closure_place(stock)

        @functools.wraps(stock)
        def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.is_stopped:
                return stock(optimizer, *args, **kwargs)
            if recorder.is_listening:
                with recorder.switched(on=False):
                    return self._step(stock, optimizer, list(args), kwargs, closure_place)
            if optimizer in self._known and self._is_left_out():
                return None
            return stock(optimizer, *args, **kwargs)

        return step

    def _is_left_out(self) -> bool:
        """Decides on a step that is taken inside a scaler's, inside a module, or in a replay."""
        monitor = self._recorder.monitor
        if monitor.is_replaying:
            return True
        if self._recorder.is_in_call:
            words = "the optimizer steps inside a module or a compiled function, where it is not watched."
            self._recorder.safely(monitor.note, words)
            return False
        return monitor.is_dropping

    def _step(self, stock: Any, optimizer: Any, args: list[Any], kwargs: dict[str, Any], place: int | None) -> Any:
        """Lightning runs the whole forward and backward pass in a closure, inside the step."""
        is_positional = place is not None and len(args) > place
        closure = args[place or 0] if is_positional else kwargs.get("closure")
        result = None

        def announce() -> None:
            event = events.StepStarts(optimizer, is_guarded=private.fused_step_may_skip(optimizer))
            if self._recorder.send(event) is events.Reply.DROP_STEP:
                raise _DroppedError

        def recorded_closure(*given: Any, **named: Any) -> Any:
            nonlocal result
            with self._recorder.switched(on=True):
                result = closure(*given, **named)  # type: ignore[misc]
            announce()
            return result

        with suppress(_DroppedError):
            if not callable(closure):
                announce()
            elif is_positional:
                args[place or 0] = _WithCall(closure, recorded_closure)
            else:
                kwargs = kwargs | {"closure": _WithCall(closure, recorded_closure)}
            result = stock(optimizer, *args, **kwargs)
        self._recorder.send(events.Step(optimizer, users_line()))
        return result


class _WithCall:
    """It stands in for a closure, and has all of its attributes."""

    def __init__(self, closure: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__ = closure
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _closure_place(step: Callable[..., Any]) -> int | None:
    """Only a parameter of that name is a closure. Another callable may be the model."""
    try:
        parameters = list(inspect.signature(step).parameters.values())[1:]
    except (TypeError, ValueError):
        return None
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names.index("closure") if "closure" in names else None
