"""What modules remember between calls, besides their weights: buffers, plain attributes and generators of their own."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_ALWAYS_COPIED = 2**16  # elements. A larger tensor is taken for a fixed table until it is seen to be written
_LONGEST_CONTAINER = 256
_CONTAINERS, _VALUES = (dict, list, deque), (Tensor, int, float, type(None), dict, list, deque, tuple)
_first_versions = WeakIdKeyDictionary()


def attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module)
    return {name: own[name] for name in own if name not in _OF_EVERY_MODULE}


def is_plain(value: Any) -> bool:
    """A dense tensor that is no weight, and has no graph behind it."""
    return type(value) is Tensor and not (value.requires_grad or value.is_nested) and value.layout == torch.strided


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in attributes(module).items()
        if is_plain(value)
    }


def may_remember(module: nn.Module) -> bool:
    """torch's own layers keep all their state in buffers."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    is_torchs = type(module).__module__.startswith("torch.")
    return bool(module._buffers) or not is_torchs or any(map(is_plain, attributes(module).values()))


def _rewinder(value: Any) -> Callable[[], object] | None:
    """For a random generator, or a method of one."""
    owner = getattr(value, "__self__", None) if callable(value) else value
    if type(owner) is random.Random:
        return partial(owner.setstate, owner.getstate())
    if isinstance(owner, torch.Generator):
        return partial(owner.set_state, owner.get_state())
    if type(owner).__module__.startswith("numpy.random"):
        bits = getattr(owner, "bit_generator", getattr(owner, "_bit_generator", None))
        return bits and partial(setattr, bits, "state", bits.state)
    return None


def _may_be_written(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_inference():
        return False
    return tensor.numel() <= _ALWAYS_COPIED or _first_versions.setdefault(tensor, tensor._version) != tensor._version


class Snapshot:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules: dict[nn.Module, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[Callable[[], object]] = []
        for module in modules:
            buffers, own = self._modules[module] = dict(module._buffers), attributes(module)
            for value in (*buffers.values(), *own.values()):
                self._keep(value)

    def _keep(self, value: Any, *, inside: bool = False) -> None:
        if value is None or type(value) in (int, float, bool, str, tuple):
            return
        if isinstance(value, Tensor):
            if is_plain(value) and id(value) not in self._copies and _may_be_written(value):
                self._copies[id(value)] = value, value.clone()
        elif type(value) in _CONTAINERS:
            if not inside and len(value) <= _LONGEST_CONTAINER:
                self._containers.append((value, value.copy()))
                for item in value.values() if isinstance(value, dict) else value:
                    self._keep(item, inside=True)
        elif rewind := _rewinder(value):
            self._generators.append(rewind)

    def buffers(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each floating buffer that the modules have now, beside what it held."""
        for module, (before, _) in self._modules.items():
            for name, now in module._buffers.items():
                old = before.get(name)
                may_differ = now is not old or id(old) in self._copies
                if may_differ and old is not None and now is not None and is_plain(now) and now.is_floating_point():
                    yield now, self._value(old)

    def held(self, module: nn.Module, name: str) -> Tensor | None:
        buffers, own = self._modules.get(module, ({}, {}))
        return self._value(old) if isinstance(old := (buffers | own).get(name), Tensor) else None

    def _value(self, tensor: Tensor) -> Tensor:
        return self._copies.get(id(tensor), (tensor, tensor))[1]

    def restore(self, *, values_only: bool = False) -> None:
        """With `values_only`, a trainer's own bookkeeping on the modules and the generators go on as they are."""
        for module, (buffers, own) in self._modules.items():
            module._buffers.update(buffers)
            now = attributes(module)
            for name in now.keys() | own.keys():
                if not values_only or all(isinstance(side.get(name), _VALUES) for side in (now, own)):
                    vars(module).pop(name, None)
                    vars(module).update({name: own[name]} if name in own else {})
        for container, contents in self._containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for tensor, copy in self._copies.values():
            # Through `data`, so that a graph which is still open does not take it for a change.
            if tensor.shape == copy.shape and 0 not in tensor.stride():
                tensor.data.copy_(copy)
            else:
                tensor.data = copy.clone()
        for rewind in () if values_only else self._generators:
            rewind()
