"""Constants that a half dtype cannot hold, such as a floor that is 0 in fp16."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanbench.diagnosis.mechanisms import Mechanism, dtype_name
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.tracing.calls import PRODUCTS, Call

_GUARDS = ("add", "sub", "rsub", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "masked_fill")


class LostConstant(NamedTuple):
    """This is a guard that rounding has taken away."""

    value: float
    becomes: float
    dtype: torch.dtype
    op: str

    def named_in(self, mechanism: Mechanism) -> Mechanism:
        name = dtype_name(self.dtype)
        sentence = f"The constant {self.value:.10g} in the {self.op} before it is {self.becomes:g} in {name}."
        info = torch.finfo(self.dtype)
        nearest = info.tiny if self.becomes == 0 else self.becomes * (1 - info.eps)
        advice = f"Apply that constant in fp32, or use one that {name} can hold, such as {nearest:.3g}."
        return Mechanism(f"{mechanism.sentence} {sentence}", advice)


class LostConstants:
    """It follows each through the operations that read its result, up to the next product."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, LostConstant] = WeakKeyDictionary()

    def behind(self, call: Call) -> LostConstant | None:
        storages = (each.untyped_storage() for each in call.operands if each.layout == torch.strided)
        if not self._by_storage:
            return None
        return next(filter(None, map(self._by_storage.get, storages)), None)

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        lost = _lost_in(call, outputs) or (None if call.name in PRODUCTS else self.behind(call))
        if lost:
            self._by_storage.update({output.untyped_storage(): lost for output in outputs})


def _lost_in(call: Call, outputs: list[Tensor]) -> LostConstant | None:
    if not outputs or outputs[0].dtype not in HALF_DTYPES or call.name.rstrip("_") not in _GUARDS:
        return None
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, float):
            rounded = float(torch.tensor(value, dtype=torch.float64).to(outputs[0].dtype))
            if rounded != value and rounded in (0, 1, -1):
                return LostConstant(value, rounded, outputs[0].dtype, call.name)
    return None
