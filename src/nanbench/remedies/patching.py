"""Changing how a live module runs, without touching its class, its weights or their names."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.errors import InputError, suggestion
from nanbench.precision.policy import dtype_of, in_fp32, weights_dtype
from nanbench.remedies.undo import Undo
from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import recast, tensors_in
from nanbench.torch_compat.wrappers import imposing, unwrapped

_TRACEABLE = hasattr(torch.compiler, "set_stance")
_COPYING = {"__getstate__": "_pickled", "__deepcopy__": "_copied", private.REPLICATE: "_replicated"}


def applied(change: Callable[[nn.Module], list[Undo]], model: nn.Module) -> Undo:
    steps = change(unwrapped(model))
    _forget_compiled_code(model)

    def undo() -> None:
        while steps:
            steps.pop()()
        _forget_compiled_code(model)

    return undo


def _forget_compiled_code(model: nn.Module) -> None:
    """torch.compile does not notice every new `forward` or hook, nor autocast a weight that has changed."""
    torch.clear_autocast_cache()
    if any(map(private.is_compiled, model.modules())):
        private.compiler().reset()


def named(kind: str, names: Sequence[str], known: dict[str, Any]) -> list[Any]:
    """All are looked up before any is changed, so a remedy for another model changes nothing."""
    missing = [name for name in names if name not in known]
    if missing:
        raise InputError(f'This model has no {kind} "{missing[0]}". {suggestion(missing[0], known)}')
    return [known[name] for name in names]


def modules_named(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    return named("module", names, dict(model.named_modules(remove_duplicate=False)))


class Forward:
    """Stands in a module's `forward`. A copy or a replica of the module gets its own, and a pickle gets none."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner = vars(module).get("forward")
        self.active = True
        self._stand_in()

    def _stand_in(self) -> None:
        vars(self.module).update(forward=self, **{name: getattr(self, own) for name, own in _COPYING.items()})

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read the signature of `forward`."""
        return self.inner or type(self.module).forward.__get__(self.module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript compiles only what passes for a function."""
        if sys._getframe(1).f_globals["__name__"] == "inspect":
            return FunctionType
        return type(self)

    def __getattr__(self, name: str) -> Any:
        """Exporters read its source."""
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__closure__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.active:
            return self.run(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def undo(self) -> None:
        """One that lies under a later wrapper cannot be taken out, and passes its calls on."""
        self.active, own = False, vars(self.module)
        while isinstance(top := own.get("forward"), Forward) and not top.active:
            for name in ("forward", *_COPYING):
                own.pop(name, None)
            own.update({"forward": top.inner} if top.inner else {})
        if isinstance(top, Forward):
            top._stand_in()

    def _pickled(self) -> dict[str, Any]:
        warnings.warn(
            "nanbench: the saved model does not hold the remedy, so that it loads without nanbench. "
            "Apply the remedy again, or run the model in fp32.",
            stacklevel=1,
        )
        state = {
            name: value for name, value in vars(self.module).items() if name not in (*_COPYING, private.COMPILED_CALL)
        }
        while isinstance(state.get("forward"), Forward):
            state |= {"forward": state["forward"].inner}
        return {name: value for name, value in state.items() if name != "forward" or value}

    def _copied(self, memo: dict[int, Any]) -> nn.Module:
        memo[id(self.module)] = twin = object.__new__(type(self.module))
        vars(twin).update(copy.deepcopy(vars(self.module), memo))
        return twin

    def _replicated(self) -> nn.Module:
        """DataParallel's replica shares the module's attributes, and so would run the first card's weights."""
        replica = getattr(type(self.module), private.REPLICATE)(self.module)
        self._for(replica)._stand_in()
        return replica

    def _for(self, replica: nn.Module) -> "Forward":
        twin = copy.copy(self)
        twin.module = replica
        twin.inner = self.inner._for(replica) if isinstance(self.inner, Forward) else self.inner
        return twin


class _InDtype(Forward):
    """This calls a module's forward in one dtype, whatever surrounds it."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, output: torch.dtype) -> None:
        super().__init__(module)
        self.dtype = dtype
        self.output = output
        self.has_own_autocast = hasattr(self.__wrapped__, "__wrapped__") or self.inner is not None
        self.has_half_weights = any(weight.dtype in HALF_DTYPES for weight in module.parameters())

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._imposed(*args, **kwargs)
        # The compiler would trace past what is imposed or swapped, and before torch 2.6 cannot trace the casts.
        if self.has_own_autocast or self.has_half_weights or not _TRACEABLE:
            return torch.compiler.disable(self._imposed)(*args, **kwargs)
        return self._cast(*args, **kwargs)

    def _imposed(self, /, *args: Any, **kwargs: Any) -> Any:
        with imposing(self.dtype), self._state_widened():
            return self._cast(*args, **kwargs)

    def _cast(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.dtype == torch.float32:
            result = in_fp32(self.__wrapped__, *args, **kwargs)
        else:
            tensors = [*self.module.parameters(), *tensors_in((args, kwargs))]
            with torch.autocast(tensors[0].device.type if tensors else "cpu", self.dtype):
                args, kwargs = recast((args, kwargs), HALF_DTYPES, torch.float32)
                result = self.__wrapped__(*args, **kwargs)
        return recast(result, {torch.float32, self.dtype} - {self.output}, self.output)

    @contextmanager
    def _state_widened(self) -> Iterator[None]:
        """It lasts for one call. So the optimizer and the state dict keep the half tensors."""
        with ExitStack() as restore:
            for owner in self.module.modules():
                for table, put_back in ((private.own_parameters(owner), _keep), (private.own_buffers(owner), _round)):
                    for name, tensor in list(table.items()):
                        if tensor is not None and tensor.dtype in HALF_DTYPES:
                            restore.callback(put_back, table, name, tensor)
                            table[name] = tensor.float()
            yield


def _keep(table: dict[str, Any], name: str, weight: Tensor) -> None:
    table[name] = weight


def _round(table: dict[str, Any], name: str, buffer: Tensor) -> None:
    """The call may have written to the wide copy, or have put another tensor in its place."""
    written = table[name]
    if written is not None:
        buffer.data = written.detach().to(buffer.dtype)
        table[name] = buffer


def run_in(precision: str, model: nn.Module, names: Sequence[str]) -> list[Undo]:
    """A part of a half model hands its output back in half."""
    dtype = dtype_of(precision)
    around = weights_dtype(model)
    undo: list[Undo] = []
    for module in modules_named(model, names):
        output = around if around in HALF_DTYPES and module is not model else torch.float32
        undo.append(_InDtype(module, dtype, output).undo)
    return undo


def widen_buffers(model: nn.Module, names: Sequence[str]) -> list[Undo]:
    """The half buffers of these modules become fp32, so that large statistics fit."""
    undo: list[Undo] = []
    for owner in (owner for module in modules_named(model, names) for owner in module.modules()):
        for name, buffer in owner.named_buffers(recurse=False):
            if buffer.dtype in HALF_DTYPES:
                undo.append(partial(_retype_buffer, owner, name, buffer.dtype))
                _retype_buffer(owner, name, torch.float32)
    return undo


def _retype_buffer(owner: nn.Module, name: str, dtype: torch.dtype) -> None:
    buffer = owner.get_buffer(name)
    buffer.data = buffer.data.to(dtype)
