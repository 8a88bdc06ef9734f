"""The tensors in one file of torch or safetensors. None of the code that a pickle names is run."""

import functools
import mmap
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nanbench.errors import InputError
from nanbench.files import MAX_NESTING, parse_json, too_deep
from nanbench.torch_compat import private

_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_UNREAD = ("_rebuild_qtensor", "_rebuild_meta_tensor_no_storage", "_rebuild_device_tensor_from_numpy")
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_MAX_HEADER_BYTES = 100 * 2**20
Found = tuple[str, Tensor | None]  # None for one that may be floating, and cannot be read


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names but torch's tensors. It keeps what it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    stands_for = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(enumerate(args))

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item

    @property
    def hides_values(self) -> bool:
        if self.stands_for == "_reconstruct":  # a NumPy array, whose dtype is such as "f4"
            return any(
                isinstance(each, _Inert) and str(each.get(0)).startswith(("f", "c")) for each in self.get("state", ())
            )
        return self.stands_for in _UNREAD


@functools.cache
def _inert(name: str) -> type[_Inert]:
    return type("_Inert", (_Inert,), {"stands_for": name})


def _with_attributes(rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
    """`rebuild` has come through `find_class` too. A subclass, such as a sharded one, keeps its values in `state`."""
    tensor = rebuild(*args)
    return tensor if isinstance(tensor, Tensor) else state


class _Unpickler(pickle.Unpickler):
    """This builds tensors and plain containers, and puts a stand-in for every other class."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _REBUILDERS:
            return private.rebuilder(name)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda data, *_: data
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return _with_attributes
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.UntypedStorage
        known = vars(torch).get(name) if module == "torch" else None
        return known if isinstance(known, torch.dtype) else _inert(name)


def _unpickled(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise InputError(f"{path}: is TorchScript, which cannot be loaded without its code. Give a state dict.")
    module = SimpleNamespace(__name__="nanbench", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load())
    return torch.load(path, "cpu", module, weights_only=False, mmap=is_zip)


def _within(value: Any, name: str, seen: set[int], path: Path, depth: int = 0) -> Iterator[Found]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, _Inert) and value.hides_values:
        yield name, None
    elif isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
        if depth > 4 * MAX_NESTING:  # a pickled module has a few levels for each of its own
            raise too_deep(path)
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            label = key if isinstance(key, str | int) else "?"
            yield from _within(item, f"{name}.{label}".lstrip("."), seen, path, depth + 1)


def _safetensors(path: Path) -> Iterator[Found]:
    """The format is a length, a JSON header and the bytes. The tool may not assume its library."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    length = int.from_bytes(data[:8], "little")
    for name, entry in parse_json(data[8 : 8 + min(length, _MAX_HEADER_BYTES)].decode(), path).items():
        if name == "__metadata__" or entry["dtype"].startswith(("I", "U", "BOOL")):
            continue
        dtype = getattr(torch, _DTYPES.get(entry["dtype"], "?"), None)
        (start, end) = entry["data_offsets"]
        if dtype is None:
            yield name, None
        elif end > start:
            yield (
                name,
                torch.frombuffer(data, dtype=dtype, count=(end - start) // dtype.itemsize, offset=8 + length + start),
            )


def tensors_of(path: Path) -> list[Found]:
    """Returns the floating and complex ones. They are mapped, so a large file takes no memory."""
    try:
        is_safe = path.suffix.lower() == ".safetensors"
        found = list(_safetensors(path) if is_safe else _within(_unpickled(path), "", set(), path))
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(
            f"{path}: damaged, or not a checkpoint of torch or safetensors ({type(error).__name__})."
        ) from None
    return [(name, each) for name, each in found if each is None or each.is_floating_point() or each.is_complex()]
