"""The few places in torch through which every trainer passes, each wrapped to tell the recorder."""

import atexit
import functools
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import dataloader

from nanbench.diagnosis.calls import is_real_or_complex
from nanbench.diagnosis.exceptions import may_be_numerical, tensors_by_frame
from nanbench.diagnosis.sites import users_line
from nanbench.watching.optimiser_step import weights_of
from nanbench.watching.recorder import Recorder
from nanbench.watching.reporting import Reporter
from nanbench.watching.session import Session


def install(path: Path, mend: bool, stop: bool) -> Recorder:
    recorder = Recorder(Session(Reporter(path, mend=mend, stop=stop)))
    for hook in (_hook_models, _hook_optimisers, _hook_scaler, _hook_clipping, _hook_loaders, _hook_endings):
        hook(recorder)
    return recorder.__enter__()


def _wrap(recorder: Recorder, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """`handler(stock, …)` gets the calls that the script makes outside any module, with the recorder off."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not recorder.is_listening:
            return stock(*args, **kwargs)
        with recorder.switched(on=False):
            return handler(stock, *args, **kwargs)

    setattr(owner, name, wrapper)


def _hook_models(recorder: Recorder) -> None:
    call, compile_ = nn.Module.__call__, torch.compile
    stock_apply = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return stock_apply.__get__(None, kind)(*args, **kwargs)

    @functools.wraps(call)
    def call_module(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or recorder.busy or not recorder.is_listening:
            return call(self, *args, **kwargs)
        return recorder.opaque_call(self, functools.partial(call, self), args, kwargs)

    def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not recorder.is_listening:
                return function(*args, **kwargs)
            return recorder.opaque_call(function, function, args, kwargs)

        return wrapper

    @functools.wraps(compile_)
    def compile_opaquely(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_opaquely, **options)
        compiled = compile_(model, **options)
        return compiled if isinstance(compiled, nn.Module) else opaque(compiled)

    nn.Module.__call__, torch.compile = call_module, compile_opaquely  # type: ignore[method-assign]
    torch.autograd.Function.apply = classmethod(opaque(apply))


def _hook_optimisers(recorder: Recorder) -> None:
    session, base = recorder.session, torch.optim.Optimizer
    hooked, initialise = base.profile_hook_step, base.__init__

    def watched(step: Callable[..., Any]) -> Callable[..., Any]:
        stock = hooked(step)

        @functools.wraps(stock)
        def wrapper(optimiser: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return stock(optimiser, *args, **kwargs)
            if session.triage.replaying:  # a module that takes its own steps must not take them again
                return None
            if not recorder.is_listening:
                if recorder.in_call and not recorder.broken:
                    recorder.safely(recorder.note_hidden_step)
                return stock(optimiser, *args, **kwargs)
            with recorder.switched(on=False):
                return _step(recorder, stock, optimiser, args, kwargs)

        return wrapper

    @functools.wraps(initialise)
    def known(optimiser: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimiser, *args, **kwargs)
        session.steps[optimiser] = 0

    def zero_optimiser(stock: Any, optimiser: Any, *args: Any, **kwargs: Any) -> None:
        recorder.safely(lambda: session.before_zeroing(lambda: weights_of(optimiser), optimiser))
        stock(optimiser, *args, **kwargs)

    def zero_module(stock: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        recorder.safely(session.before_zeroing, lambda: list(module.parameters()), None)
        stock(module, *args, **kwargs)

    base.profile_hook_step, base.__init__ = staticmethod(watched), known  # type: ignore[assignment, method-assign]
    _wrap(recorder, base, "zero_grad", zero_optimiser)
    _wrap(recorder, nn.Module, "zero_grad", zero_module)


def _step(recorder: Recorder, stock: Any, optimiser: Any, args: Any, kwargs: Any) -> Any:
    """Lightning runs the whole forward and backward pass in a closure, inside the step."""
    session, closure, finite = recorder.session, kwargs.get("closure", args[0] if args else None), [True]

    def check() -> None:
        finite[0] = bool(recorder.safely(session.before_step, optimiser, scaler_guards=False))

    def recorded_closure() -> Any:
        with recorder.switched(on=True):
            loss = closure()
        check()
        return loss

    if not callable(closure):
        check()
    elif "closure" in kwargs:
        kwargs = kwargs | {"closure": recorded_closure}
    else:
        args = (recorded_closure, *args[1:])
    result = stock(optimiser, *args, **kwargs)
    recorder.safely(session.after_step, optimiser, users_line(), had_finite_gradients=finite[0])
    return result


def _hook_scaler(recorder: Recorder) -> None:
    session, scaler_class = recorder.session, torch.amp.GradScaler

    def scale(stock: Any, scaler: Any, outputs: Any) -> Any:
        result = stock(scaler, outputs)
        if scaler.is_enabled():
            recorder.safely(recorder.scaled, outputs, result, scaler._scale)
        return result

    def step(stock: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            with recorder.switched(on=True):
                return stock(scaler, optimizer, *args, **kwargs)
        finite = recorder.safely(session.before_step, optimizer, scaler_guards=True)
        result = stock(scaler, optimizer, *args, **kwargs)
        recorder.safely(session.after_step, optimizer, users_line(), had_finite_gradients=bool(finite))
        return result

    _wrap(recorder, scaler_class, "scale", scale)
    _wrap(recorder, scaler_class, "step", step)
    for name in ("unscale_", "update"):
        _wrap(recorder, scaler_class, name, lambda stock, *args, **kwargs: stock(*args, **kwargs))


def _hook_clipping(recorder: Recorder) -> None:
    def clip(stock: Any, *args: Any, **kwargs: Any) -> Any:
        norm = stock(*args, **kwargs)
        recorder.safely(recorder.session.clipped, norm, users_line())
        return norm

    _wrap(recorder, nn.utils.clip_grad, "clip_grad_norm_", clip)
    nn.utils.clip_grad_norm_ = nn.utils.clip_grad.clip_grad_norm_


def _hook_loaders(recorder: Recorder) -> None:
    """A loader asks its sampler for indices in the order in which it hands out their batches."""
    base = dataloader._BaseDataLoaderIter
    ask, hand_out, reset = base._next_index, base.__next__, base._reset

    def next_index(loader: Any) -> Any:
        vars(loader).setdefault("_nanbench_asked", deque()).append(indices := ask(loader))
        return indices

    def start_again(loader: Any, *args: Any, **kwargs: Any) -> None:
        vars(loader).pop("_nanbench_asked", None)
        reset(loader, *args, **kwargs)

    def next_batch(loader: Any) -> Any:
        batch, asked = hand_out(loader), vars(loader).get("_nanbench_asked")
        indices = asked.popleft() if asked else None
        if recorder.is_listening:
            is_known = getattr(loader, "_in_order", True) and loader._dataset_kind == dataloader._DatasetKind.Map
            with recorder.switched(on=False):
                recorder.safely(
                    recorder.tape.provenance.note_batch, batch, loader._dataset, indices if is_known else None
                )
        return batch

    def after_fork() -> None:
        frame: Any = sys._getframe()
        while frame and not recorder.broken:  # a loader's worker has nothing to watch
            recorder.broken, frame = frame.f_code.co_filename == dataloader.__file__, frame.f_back

    base._next_index, base.__next__, base._reset = next_index, next_batch, start_again  # type: ignore[assignment, method-assign]
    os.register_at_fork(after_in_child=after_fork)


def _hook_endings(recorder: Recorder) -> None:
    print_exception = sys.excepthook

    def look_into(error: BaseException) -> None:
        """One that was raised outside any call, as by the script's own assertion."""
        for tensor in (
            tensor for tensors in tensors_by_frame(error) for tensor in tensors if is_real_or_complex(tensor)
        ):
            if (output := recorder.tape.maker(tensor)) and (tensor.isnan() | (tensor.abs() == torch.inf)).any():
                recorder.session.raised(*output)
                return

    def on_exception(kind: Any, error: BaseException, traceback: Any) -> None:
        if recorder.is_listening and may_be_numerical(error):
            recorder.session.reporter.only_report()
            with recorder.switched(on=False):
                recorder.safely(look_into, error)
        print_exception(kind, error, traceback)

    def finish() -> None:
        if recorder.is_listening:
            with recorder.switched(on=False):
                recorder.safely(recorder.session.finish)
        recorder.broken = True

    sys.excepthook = on_exception
    atexit.register(finish)
