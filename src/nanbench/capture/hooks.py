"""The few places in torch through which every trainer passes, each wrapped to send an event.

A wrapper passes on whatever it is given. Its own parameters are positional-only, and it assumes no signature.
"""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.capture import events
from nanbench.capture.optimizers import OptimizerHooks
from nanbench.capture.recorder import Recorder
from nanbench.capture.samples import BatchSource, id_lists
from nanbench.torch_compat import private
from nanbench.torch_compat.loaders import Loaded, follow_loaders
from nanbench.torch_compat.nested import fields_of
from nanbench.torch_compat.patches import wrap
from nanbench.tracing.sites import users_line


class Hooks:
    """They are in torch from `install` until `stack` closes."""

    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder = recorder
        self._stack = stack
        self._scaler: Any = None  # while its factor is in the gradients

    def install(self) -> None:
        wrap(self._stack, "torch.nn:Module.__call__", self._module_call)
        wrap(self._stack, "torch:compile", self._compile)
        wrap(self._stack, "torch.autograd:Function.apply", self._function_apply)
        OptimizerHooks(self._recorder, self._stack).install()
        follow_loaders(self._stack, self._recorder.loading, self._note_batch)
        handlers: dict[str, Callable[..., Any]] = {
            "torch.optim:Optimizer.zero_grad": self._zero_grad,
            "torch.nn:Module.zero_grad": self._zero_grad,
            "torch.amp:GradScaler.scale": self._scale,
            "torch.amp:GradScaler.step": self._scaler_step,
            "torch.amp:GradScaler.unscale_": self._unscale,
            "torch.amp:GradScaler.update": self._unscale,
            "torch.nn.utils:clip_grad_norm_": self._clip,
            "torch.nn.utils.clip_grad:clip_grad_norm_": self._clip,
            "torch:save": self._save,
        }
        for name, handler in handlers.items():
            wrap(self._stack, name, functools.partial(self._outside_modules, handler))
        self._stack.enter_context(self._recorder)

    def _outside_modules(self, handler: Callable[..., Any], stock: Any) -> Any:
        """`handler(stock, …)` gets the calls that the script makes outside any module, with the recorder off."""
        recorder = self._recorder

        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not recorder.is_listening:
                return stock(*args, **kwargs)
            with recorder.switched(on=False):
                return handler(stock, *args, **kwargs)

        return wrapper

    def _module_call(self, stock: Any) -> Any:
        recorder = self._recorder

        @functools.wraps(stock)
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or recorder.is_busy or not recorder.is_listening:
                return stock(module, *args, **kwargs)
            return recorder.opaque_call(module, functools.partial(stock, module), args, kwargs)

        return call_module

    def _opaque(self, function: Callable[..., Any], *, is_compiled: bool) -> Callable[..., Any]:
        recorder = self._recorder

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            with recorder.monitor.unobserved() if is_compiled else nullcontext():
                if not recorder.is_listening:
                    return function(*args, **kwargs)
                return recorder.opaque_call(function, function, args, kwargs)

        return wrapper

    def _function_apply(self, stock: Any) -> Any:
        def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return stock.__get__(None, kind)(*args, **kwargs)

        return classmethod(self._opaque(apply, is_compiled=False))

    def _compile(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def compile_opaquely(*args: Any, **kwargs: Any) -> Any:
            if _argument(args, kwargs, 0, "model") is None:  # it is used as a decorator with options
                return lambda model: compile_opaquely(
                    model, **{name: kwargs[name] for name in kwargs.keys() - {"model"}}
                )
            compiled = stock(*args, **kwargs)
            if isinstance(compiled, nn.Module):
                return compiled
            return self._opaque(compiled, is_compiled=True)

        return compile_opaquely

    def _zero_grad(self, stock: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = owner if isinstance(owner, torch.optim.Optimizer) else None
        self._recorder.send(events.ZeroGrad(optimizer, users_line()))
        return stock(owner, *args, **kwargs)

    def _scale(self, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._scaler = scaler
            loss = _argument(args, kwargs, 0, "outputs")
            self._recorder.safely(self._recorder.scaled, loss, result, private.scale_on_device(scaler))
        return result

    def _unscale(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._scaler = None
        return stock(*args, **kwargs)

    def _scaler_step(self, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            with self._recorder.switched(on=True):
                return stock(scaler, *args, **kwargs)
        self._scaler = None
        optimizer = _argument(args, kwargs, 0, "optimizer")
        self._recorder.send(events.StepStarts(optimizer, is_guarded=True, scale=private.scale_on_device(scaler)))
        result = stock(scaler, *args, **kwargs)
        self._recorder.send(events.Step(optimizer, users_line()))
        return result

    def _clip(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        norm = stock(*args, **kwargs)
        limit = _argument(args, kwargs, 1, "max_norm")
        scale = private.scale_on_device(self._scaler) if isinstance(limit, int | float) else None
        self._recorder.send(events.Clip(norm, limit, scale, users_line()))
        return norm

    def _save(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        file = _argument(args, kwargs, 1, "f")
        if isinstance(file, str | os.PathLike):
            self._recorder.send(events.Saved(os.fspath(file)))
        return result

    def _note_batch(self, loaded: Loaded) -> None:
        if self._recorder.is_listening:
            with self._recorder.switched(on=False):
                self._recorder.safely(self._note_source, loaded)

    def _note_source(self, loaded: Loaded) -> None:
        batch = loaded.batch
        if not (isinstance(batch, Tensor | list | tuple) or fields_of(batch)):  # a class of its own, as SpeechBrain's
            batch = {name: part for name, part in getattr(batch, "__dict__", {}).items() if name[0] != "_"}
        ids = next((ids for ids in id_lists(batch) if len(ids) == len(loaded.indices or ids)), [])
        source = BatchSource(loaded.dataset, loaded.indices, ids, loaded.is_collated_by_torch)
        self._recorder.tape.provenance.note_batch(batch, source)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)
