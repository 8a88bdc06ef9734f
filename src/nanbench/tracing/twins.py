"""An fp32 twin of each value of a forward pass, made by repeating every operation on the twins of its operands."""

import resource
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.tracing.calls import Call, is_real_or_complex
from nanbench.tracing.exact import attention

_SHARE_OF_MEMORY = 0.025


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return _SHARE_OF_MEMORY * torch.cuda.max_memory_allocated(device)
    return _SHARE_OF_MEMORY * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


class _Twin(NamedTuple):
    """This is the fp32 counterpart of one storage."""

    dtype: torch.dtype  # of the real one
    values: Tensor  # of its whole storage, so that views share them


class Twins:
    """They take a small share of the run's memory. The oldest give way, and start again from the real values."""

    def __init__(self) -> None:
        self._twins: WeakKeyDictionary[Any, _Twin] = WeakKeyDictionary()  # the last used comes last
        self._most_bytes = 0.0
        self._bytes = 0

    def of(self, tensor: Tensor) -> Tensor | None:
        if not is_real_or_complex(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        twin = self._twins.pop(storage, None)
        if twin is None:
            return None
        self._twins[storage] = twin
        fits = twin.dtype == tensor.dtype and len(twin.values) * tensor.element_size() == storage.nbytes()
        if not fits:
            return None
        return twin.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def prepare(self, call: Call) -> Call | None:
        """Returns the same call on twins. Make it before the real one runs, which may write into its operands."""
        floating = list(filter(is_real_or_complex, call.operands))
        in_half = call.kwargs.get("dtype") in HALF_DTYPES or any(each.dtype in HALF_DTYPES for each in floating)
        if not (in_half or any(each.untyped_storage() in self._twins for each in floating)):
            return None
        self._most_bytes = self._most_bytes or _budget(
            call.operands[0].device if call.operands else torch.device("cpu")
        )
        is_random = torch.Tag.nondeterministic_seeded in call.op.tags and not (
            call.is_fused_attention or call.name == "dropout"
        )
        if is_random or call.op.namespace != "aten" or _bytes_needed(call) > self._most_bytes:
            self.forget(call.written)
            return None
        written = set(map(id, call.written))

        def twin(tensor: Tensor) -> Tensor:
            own = self.of(tensor)
            value = _wide(tensor) if own is None else own
            return value.clone() if id(tensor) in written else value

        return call.with_tensors(twin).in_dtype(torch.float32)

    def follow(self, call: Call, wide: Call, result: Any) -> dict[int, Tensor]:
        """Returns the twin of each floating output, by the output's place. An integer one is at -1."""
        if call.name == "dropout":  # on a GPU, where it is one kernel
            twins = [wide.args[0] * result[1] / (1 - wide.args[1])]
        elif call.is_fused_attention:  # its dropout cannot be drawn again, so only what the twins change is added
            twins = [result[0] + attention(wide)[0] - attention(call.with_tensors(_wide))[0]]
        else:
            made = wide.op(*wide.args, **wide.kwargs)
            if call.name == "to" and not (made.is_floating_point() or made.is_complex()):
                return {-1: made}
            twins = wide.outputs(made)
        found = dict(enumerate(twins))
        for output, twin in zip(call.outputs(result), twins, strict=False):
            if output.shape != twin.shape:
                return {}
            self._keep(output, twin)
        return found

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in filter(is_real_or_complex, tensors):
            self._twins.pop(tensor.untyped_storage(), None)

    def _keep(self, output: Tensor, twin: Tensor) -> None:
        storage = output.untyped_storage()
        length = storage.nbytes() // output.element_size()
        own = self.of(output)
        if own is not None:
            own.copy_(twin)
        elif 4 * length <= self._most_bytes:
            is_whole = output.numel() == length and not output.storage_offset() and twin.stride() == output.stride()
            if is_whole and twin.untyped_storage().nbytes() == length * twin.element_size():
                values = twin.as_strided((length,), (1,), 0)
            else:
                values = output.as_strided((length,), (1,), 0).to(twin.dtype, copy=True)
                values.as_strided(output.shape, output.stride(), output.storage_offset()).copy_(twin)
            self._twins[storage] = _Twin(output.dtype, values)
            self._make_room(values.nbytes)

    def _make_room(self, added: int) -> None:
        self._bytes += added  # an upper bound, as twins also go with their tensors
        if self._bytes > self._most_bytes:
            self._bytes = sum(twin.values.nbytes for twin in self._twins.values())
            for storage in list(self._twins):
                if self._bytes > self._most_bytes * 3 / 4:
                    self._bytes -= self._twins.pop(storage).values.nbytes


def _bytes_needed(call: Call) -> int:
    if call.is_fused_attention:
        query, key = call.args[:2]
        return int(8 * query.numel() // query.shape[-1] * key.shape[-2])
    return 4 * max((each.numel() for each in call.operands), default=0)
