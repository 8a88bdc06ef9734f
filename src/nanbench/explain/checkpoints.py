"""Which tensors of anyone's checkpoint are not finite. None of the code that a pickle names is run."""

import mmap
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nanbench.errors import InputError
from nanbench.files import MAX_NESTING, parse_json, too_deep

_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
_FLOATING = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MAX_HEADER_BYTES, _LISTED = 100 * 2**20, 8
_OPTIMIZER = re.compile(r"optim|exp_avg|momentum_buffer|square_avg")
_BUFFER = re.compile(r"running_(mean|var)$")


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names but torch's tensors. It keeps what it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(enumerate(args))

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _REBUILDERS:
            return getattr(torch._utils, name)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.UntypedStorage
        known = vars(torch).get(name) if module == "torch" else None
        return known if isinstance(known, torch.dtype) else _Inert


def _unpickled(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise InputError(f"{path}: is TorchScript, which cannot be loaded without its code. Give a state dict.")
    module = SimpleNamespace(__name__="nanbench", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())
    return torch.load(path, "cpu", module, weights_only=False, mmap=is_zip)


def _tensors(value: Any, name: str, seen: set[int], path: Path, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        if depth > 4 * MAX_NESTING:  # a pickled module has a few levels for each of its own
            raise too_deep(path)
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            label = key if isinstance(key, str | int) else "?"
            yield from _tensors(item, f"{name}.{label}".lstrip("."), seen, path, depth + 1)


def _safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The format is a length, a JSON header and the bytes. The tool may not assume its library."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    length = int.from_bytes(data[:8], "little")
    for name, entry in parse_json(data[8 : 8 + min(length, _MAX_HEADER_BYTES)].decode(), path).items():
        if name != "__metadata__" and (dtype := _FLOATING.get(entry["dtype"])):
            start, end = entry["data_offsets"]
            if end > start:
                yield (
                    name,
                    torch.frombuffer(
                        data, dtype=dtype, count=(end - start) // dtype.itemsize, offset=8 + length + start
                    ),
                )


@dataclass(frozen=True)
class Spoilt:
    name: str
    kind: str
    nans: int
    infinities: int
    size: int
    may_be_mask: bool

    def __str__(self) -> str:
        mask = "; only -inf, so it may be a mask" if self.may_be_mask else ""
        return f"{self.name}: {self.nans:,} NaN and {self.infinities:,} Inf of {self.size:,}{mask}"


def inspect_checkpoint(path: Path) -> tuple[int, list[Spoilt]]:
    """The count of its floating tensors, and those that are not finite."""
    count, spoilt = 0, []
    try:
        is_safe = path.suffix.lower() == ".safetensors"
        for name, tensor in _safetensors(path) if is_safe else _tensors(_unpickled(path), "", set(), path):
            if tensor.is_floating_point() and tensor.element_size() > 1:
                count += 1
                nans, infinities = int(tensor.isnan().sum()), int(tensor.isinf().sum())
                kind = (
                    "optimizer states"
                    if _OPTIMIZER.search(name)
                    else "buffers"
                    if _BUFFER.search(name)
                    else "weights or other buffers"
                )
                if nans or infinities:
                    spoilt.append(
                        Spoilt(name, kind, nans, infinities, tensor.numel(), not (nans or tensor.isposinf().any()))
                    )
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(
            f"{path}: damaged, or not a checkpoint of torch or safetensors ({type(error).__name__})."
        ) from None
    if not count:
        raise InputError(f"{path}: holds no floating-point tensor.")
    return count, spoilt


def checkpoint_report(count: int, spoilt: list[Spoilt]) -> str:
    if not spoilt:
        return f"All {count:,} floating-point tensors are finite. Go on from it under: nanbench watch -- COMMAND"
    lines = [f"{len(spoilt):,} of {count:,} floating-point tensors are not finite."]
    for kind in dict.fromkeys(each.kind for each in spoilt):
        some = [each for each in spoilt if each.kind == kind]
        lines += [f"  {kind} ({len(some)})", *(f"    {each}" for each in some[:_LISTED])]
        lines += [f"    and {len(some) - _LISTED} more"] * (len(some) > _LISTED)
    kinds = {each.kind for each in spoilt if not each.may_be_mask}
    if kinds == {"buffers"}:
        lines.append(
            "Only running statistics are spoilt: a bad forward pass wrote them, though its update was skipped."
        )
    if kinds:
        lines.append("Training cannot mend this. Go on from an earlier checkpoint under: nanbench watch -- COMMAND")
    return "\n".join(lines)
