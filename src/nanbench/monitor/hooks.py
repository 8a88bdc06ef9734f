"""The few places in torch through which every trainer passes, each wrapped to tell the recorder."""

import atexit
import functools
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.data import dataloader, default_collate

from nanbench.detectors.detector import Clipping
from nanbench.diagnosis.calls import is_real_or_complex
from nanbench.diagnosis.exceptions import DEVICE_ASSERTION, may_be_numerical, tensors_by_frame
from nanbench.diagnosis.sites import users_line
from nanbench.monitor.launching import Options
from nanbench.monitor.recorder import Recorder
from nanbench.monitor.samples import Drawn, id_lists
from nanbench.monitor.session import Session
from nanbench.precision.as_gpu import as_gpu
from nanbench.precision.patches import patch


class _DroppedError(Exception):
    """Leaves an optimizer's step from inside its closure."""


class Hooks:
    """They are in torch from `install` until `stack` closes."""

    def __init__(self, options: Options) -> None:
        self.recorder, self.stack = Recorder(Session(options)), ExitStack()
        self._session, self._safely = self.recorder.session, self.recorder.safely
        self._kinds: set[type] = set()  # of optimizer
        self._scaler: Any = None  # while its factor is in the gradients

    def install(self) -> "Hooks":
        for hook in (self._models, self._optimizers, self._scalers, self._clipping, self._loaders, self._saving):
            hook()
        self.stack.enter_context(self.recorder)
        return self

    def finish(self) -> None:
        if self.recorder.is_listening:
            with self.recorder.switched(on=False):
                self._safely(self._session.finish)
        self.recorder.broken = True

    def _wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """`handler(stock, …)` gets the calls that the script makes outside any module, with the recorder off."""
        stock, recorder = getattr(owner, name), self.recorder

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not recorder.is_listening:
                return stock(*args, **kwargs)
            with recorder.switched(on=False):
                return handler(stock, *args, **kwargs)

        patch(self.stack, owner, name, wrapper)

    def _models(self) -> None:
        recorder, call, compile_ = self.recorder, nn.Module.__call__, torch.compile
        stock_apply = inspect.getattr_static(torch.autograd.Function, "apply")

        def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
            return stock_apply.__get__(None, kind)(*args, **kwargs)

        @functools.wraps(call)
        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.busy or not recorder.is_listening:
                return call(module, *args, **kwargs)
            return recorder.opaque_call(module, functools.partial(call, module), args, kwargs)

        def opaque(function: Callable[..., Any], *, is_compiled: bool) -> Callable[..., Any]:
            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    return function(*args, **kwargs)
                with self._session.monitor.unobserved() if is_compiled else ExitStack():
                    if not recorder.is_listening:
                        return function(*args, **kwargs)
                    return recorder.opaque_call(function, function, args, kwargs)

            return wrapper

        @functools.wraps(compile_)
        def compile_opaquely(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(compile_opaquely, **options)
            compiled = compile_(model, **options)
            return compiled if isinstance(compiled, nn.Module) else opaque(compiled, is_compiled=True)

        patch(self.stack, nn.Module, "__call__", call_module)
        patch(self.stack, torch, "compile", compile_opaquely)
        patch(self.stack, torch.autograd.Function, "apply", classmethod(opaque(apply, is_compiled=False)))

    def _optimizers(self) -> None:
        session, base, initialise = self._session, torch.optim.Optimizer, torch.optim.Optimizer.__init__

        @functools.wraps(initialise)
        def known(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            self.know(optimizer)

        def zero(stock: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
            self._safely(session.before_zeroing, owner if isinstance(owner, base) else None, users_line())
            stock(owner, *args, **kwargs)

        patch(self.stack, base, "__init__", known)
        for owner in (base, nn.Module):
            self._wrap(owner, "zero_grad", zero)

    def know(self, optimizer: Any) -> None:
        self._session.steps[optimizer] = 0
        if (kind := type(optimizer)) not in self._kinds:
            self._kinds.add(kind)
            patch(self.stack, kind, "step", self._watched_step(kind.step))

    def _watched_step(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        recorder, session = self.recorder, self._session

        @functools.wraps(stock)
        def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.broken:
                return stock(optimizer, *args, **kwargs)
            if session.triage.is_replaying and optimizer in session.steps:  # a module may take its own steps
                return None
            if recorder.is_listening:
                with recorder.switched(on=False):
                    return self._step(stock, optimizer, args, kwargs)
            if recorder.in_call:
                self._safely(
                    session.responder.reporter.note,
                    "the optimizer steps inside a module or a compiled function, where it is not watched.",
                )
            return None if session.responder.is_dropping and not recorder.in_call else stock(optimizer, *args, **kwargs)

        return wrapper

    def _step(self, stock: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """Lightning runs the whole forward and backward pass in a closure, inside the step."""
        session, closure, result = self._session, kwargs.get("closure", args[0] if args else None), None
        is_guarded = getattr(optimizer, "found_inf", None) is not None  # a fused step skips on the device

        def check() -> None:
            self._safely(session.before_step, optimizer, is_guarded=is_guarded)
            if session.responder.is_dropping:
                raise _DroppedError

        def recorded_closure() -> Any:
            nonlocal result
            with self.recorder.switched(on=True):
                result = closure()
            check()
            return result

        try:
            if not callable(closure):
                check()
            elif "closure" in kwargs:
                kwargs = kwargs | {"closure": recorded_closure}
            else:
                args = (recorded_closure, *args[1:])
            result = stock(optimizer, *args, **kwargs)
        except _DroppedError:
            pass
        self._safely(session.after_step, optimizer, users_line())
        return result

    def _scalers(self) -> None:
        recorder, session, kind = self.recorder, self._session, torch.amp.GradScaler

        def scale(stock: Any, scaler: Any, outputs: Any) -> Any:
            result = stock(scaler, outputs)
            if scaler.is_enabled():
                self._scaler = scaler
                self._safely(recorder.scaled, outputs, result, scaler._scale)
            return result

        def unscale(stock: Any, *args: Any, **kwargs: Any) -> Any:
            self._scaler = None
            return stock(*args, **kwargs)

        def step(stock: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled():
                with recorder.switched(on=True):
                    return stock(scaler, optimizer, *args, **kwargs)
            self._scaler = None
            self._safely(session.before_step, optimizer, is_guarded=True)
            result = stock(scaler, optimizer, *args, **kwargs)
            self._safely(session.after_step, optimizer, users_line())
            return result

        for name, handler in (("scale", scale), ("step", step), ("unscale_", unscale), ("update", unscale)):
            self._wrap(kind, name, handler)

    def _clipping(self) -> None:
        def clip(stock: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            norm = stock(parameters, max_norm, *args, **kwargs)
            scale = self._scaler._scale if self._scaler and isinstance(max_norm, int | float) else None
            self._safely(self._session.clipped, Clipping(norm, max_norm, scale, users_line()))
            return norm

        self._wrap(nn.utils.clip_grad, "clip_grad_norm_", clip)
        patch(self.stack, nn.utils, "clip_grad_norm_", nn.utils.clip_grad.clip_grad_norm_)

    def _saving(self) -> None:
        def save(stock: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            stock(obj, f, *args, **kwargs)
            if isinstance(f, str | os.PathLike):
                self._session.monitor.run.history.saved.append((self._session.step - 1, os.fspath(f)))

        self._wrap(torch, "save", save)

    def _loaders(self) -> None:
        """A loader asks its sampler for indices in the order in which it hands out their batches."""
        recorder, base = self.recorder, dataloader._BaseDataLoaderIter
        ask, hand_out, reset = base._next_index, base.__next__, base._reset

        def next_index(loader: Any) -> Any:
            vars(loader).setdefault("_nanbench_asked", deque()).append(indices := ask(loader))
            return indices

        def start_again(loader: Any, *args: Any, **kwargs: Any) -> None:
            vars(loader).pop("_nanbench_asked", None)
            reset(loader, *args, **kwargs)

        def note(loader: Any, batch: Any, indices: Any) -> None:
            is_known = getattr(loader, "_in_order", True) and loader._dataset_kind == dataloader._DatasetKind.Map
            places = list(indices) if is_known and isinstance(indices, list | tuple) else []
            drawn = Drawn(loader._dataset, places, next(id_lists(batch), []), loader._collate_fn is default_collate)
            recorder.tape.provenance.note_batch(batch, drawn)

        def next_batch(loader: Any) -> Any:
            with ExitStack() as stack:
                if is_listening := recorder.is_listening:
                    patch(stack, recorder, "is_loading", True)
                batch, asked = hand_out(loader), vars(loader).get("_nanbench_asked")
            indices = asked.popleft() if asked else None
            if is_listening:
                with recorder.switched(on=False):
                    self._safely(note, loader, batch, indices)
            return batch

        for name, hook in (("_next_index", next_index), ("__next__", next_batch), ("_reset", start_again)):
            patch(self.stack, base, name, hook)

    def until_exit(self) -> None:
        recorder, session, print_exception = self.recorder, self._session, sys.excepthook

        def look_into(error: BaseException) -> None:
            session.responder.begin_ending()
            if DEVICE_ASSERTION in str(error):
                session.responder.reporter.note(_ON_THE_DEVICE)
                recorder.broken = True
            elif not session.ended_by(error) and may_be_numerical(error):  # it may be the script's own assertion
                held = (each for tensors in tensors_by_frame(error) for each in tensors if is_real_or_complex(each))
                outputs = (recorder.tape.maker(each) for each in held if not each.isfinite().all())
                if output := next(filter(None, outputs), None):
                    session.raised(error, *output)
                    session.ended_by(error)

        def ending_in(error: BaseException | None) -> None:
            if error and recorder.is_listening:
                with recorder.switched(on=False):
                    self._safely(look_into, error)

        def on_exception(kind: Any, error: BaseException, traceback: Any) -> None:
            ending_in(error)
            print_exception(kind, error, traceback)

        def leave(status: Any = None, /) -> NoReturn:
            """Launchers catch an error, print it, and exit."""
            ending_in(sys.exc_info()[1] if status else None)
            raise SystemExit(status)

        def at_exit() -> None:
            self.finish()
            session.responder.reporter.exit_if_it_must_fail()

        def after_fork() -> None:
            frame: Any = sys._getframe()
            while frame and not recorder.broken:  # a loader's worker has nothing to watch
                recorder.broken, frame = frame.f_code.co_filename == dataloader.__file__, frame.f_back

        sys.excepthook, sys.exit = on_exception, leave
        atexit.register(at_exit)
        os.register_at_fork(after_in_child=after_fork)


_ON_THE_DEVICE = (
    "an assertion on the GPU has ended this process's use of it, so the step cannot be run again. A NaN that reaches "
    "binary_cross_entropy or multinomial does that. To have it traced, run on a CPU with --emulate."
)


def install(options: Options) -> Hooks:
    """For the rest of the process."""
    hooks = Hooks(options)
    if options.emulate:
        hooks.stack.enter_context(as_gpu(options.emulate))
    hooks.install().until_exit()
    return hooks
