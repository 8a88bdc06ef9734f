"""Showing each operation to a listener, as the script itself runs it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from nanbench.torch_compat import private
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call
from nanbench.tracing.operations import Operation
from nanbench.tracing.twins import Twins

_MOST_OPERATIONS = 100_000
_PLAIN = (Tensor, nn.Parameter)
Listener = Callable[[Operation], None]


class Observer(TorchDispatchMode):
    """An observer takes one sample. Any trouble of its own drops the sample, and the operation goes on."""

    def __init__(self, forward: Listener, *, shadowed: bool = False) -> None:
        super().__init__()
        self._forward = forward
        self._backward: Listener | None = None
        self._twins = Twins() if shadowed else None
        self._running: list[nn.Module] = []
        self._operations = 0
        self.is_dropped = False
        self.dtypes: set[torch.dtype] = set()

    def follow_backward(self, listener: Listener) -> None:
        self._backward = listener

    @contextmanager
    def observing(self, *, modules: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            # The hooks are global, as a Transformer layer that has one of its own leaves its fused path.
            if modules:
                stack.enter_context(register_module_forward_pre_hook(lambda module, _: self._running.append(module)))
                stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
            stack.enter_context(self)
            yield

    def _leave(self, *_: Any) -> None:
        del self._running[-1:]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_dropped or getattr(func, "is_view", True) or any(kind not in _PLAIN for kind in types):
            return func(*args, **kwargs)
        call = Call(func, args, kwargs)
        is_backward = private.current_autograd_node() is not None
        if not call.computes or (is_backward and not self._backward):
            return func(*args, **kwargs)
        wide = self._safely(self._twins.prepare, call) if self._twins and not is_backward else None
        result = func(*args, **kwargs)
        if func.namespace == "aten" and is_backward:
            self._safely(self._backward, Operation(call, None, result))
        elif func.namespace == "aten":
            self._safely(self._show, call, wide, result)
        return result

    def _safely(self, function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception:
            self._drop()
            return None

    def _drop(self) -> None:
        self.is_dropped = True
        self._twins = None

    def _show(self, call: Call, wide: Call | None, result: Any) -> None:
        operation = Operation(call, self._running[-1] if self._running else None, result)
        self.dtypes.update(output.dtype for output in operation.outputs)
        if self._twins and wide:
            try:
                operation.twins = self._twins.follow(call, wide, result)
            except RuntimeError:  # it refuses fp32, as a kernel made for half does
                self._twins.forget(call.written)
        self._forward(operation)
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            self._drop()
