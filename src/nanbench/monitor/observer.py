"""Showing the detectors each operation as the script itself runs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from nanbench.detectors.detector import Detector, Operation
from nanbench.detectors.twins import Twins
from nanbench.diagnosis.calls import Call
from nanbench.diagnosis.underflow import flushes

_MOST_OPERATIONS = 100_000
_PLAIN = (Tensor, nn.Parameter)


class Observer(TorchDispatchMode):
    """Of one sample. Any trouble of its own, such as a lack of memory, drops the sample, and the operation goes on."""

    def __init__(self, detectors: Sequence[Detector], *, shadowed: bool) -> None:
        super().__init__()
        self._detectors, self._twins = detectors, Twins() if shadowed else None
        self._running: list[nn.Module] = []
        self._operations = 0
        self.is_dropped = self.has_flushed = self.audits_backward = False
        self.dtypes: set[torch.dtype] = set()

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

    def drop(self) -> None:
        self.is_dropped, self._twins = True, None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_dropped or getattr(func, "is_view", True) or any(kind not in _PLAIN for kind in types):
            return func(*args, **kwargs)
        call, is_backward = Call(func, args, kwargs), torch._C._current_autograd_node() is not None
        if not call.computes or (is_backward and not self.audits_backward):
            return func(*args, **kwargs)
        wide = self._safely(self._twins.prepare, call) if self._twins and not is_backward else None
        result = func(*args, **kwargs)
        if func.namespace == "aten":
            self._safely(self._audit if is_backward else self._show, call, wide, result)
        return result

    def _safely(self, function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception:
            self.drop()
            return None

    def _show(self, call: Call, wide: Call | None, result: Any) -> None:
        operation = Operation(call, self._running[-1] if self._running else None, result)
        self.dtypes.update(output.dtype for output in operation.outputs)
        if self._twins and wide:
            try:
                operation.twins = self._twins.follow(call, wide, result)
            except RuntimeError:  # it refuses fp32, as a kernel made for half does
                self._twins.forget(call.written)
        for detector in self._detectors:
            detector.observe(operation)
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            self.drop()

    def _audit(self, call: Call, _: None, result: Any) -> None:
        self.has_flushed = self.has_flushed or flushes(call, result) is not None
