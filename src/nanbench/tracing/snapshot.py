"""What modules remember between calls, besides their weights: buffers, plain attributes and generators of their own."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.torch_compat import private

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {private.COMPILED_CALL}
_ALWAYS_COPIED = 2**16  # elements. A larger tensor is taken for a fixed table until it is seen to be written
_LONGEST_CONTAINER = 256
_CONTAINERS = (dict, list, deque)
_VALUES = (Tensor, int, float, type(None), dict, list, deque, tuple)
_SAMPLED = 4096  # elements of a large tensor
_first_versions = WeakIdKeyDictionary()
_writes = WeakIdKeyDictionary()


def attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module)
    return {name: own[name] for name in own if name not in _OF_EVERY_MODULE}


def is_plain(value: Any) -> bool:
    """Says whether it is a dense tensor that is no weight, and has no graph behind it."""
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
    return bool(private.own_buffers(module)) or not is_torchs or any(map(is_plain, attributes(module).values()))


def _rewinder(value: Any) -> Callable[[], object] | None:
    """Returns what sets a random generator back, given the generator or a method of it."""
    owner = getattr(value, "__self__", None) if callable(value) else value
    if type(owner) is random.Random:
        return partial(owner.setstate, owner.getstate())
    if isinstance(owner, torch.Generator):
        return partial(owner.set_state, owner.get_state())
    if type(owner).__module__.startswith("numpy.random"):
        bits = getattr(owner, "bit_generator", getattr(owner, "_bit_generator", None))
        return bits and partial(setattr, bits, "state", bits.state)
    return None


class _Writes:
    """It tells whether a large tensor is written to. A write through `.data` shows only in its values."""

    def __init__(self, tensor: Tensor) -> None:
        self._version = private.version_of(tensor)
        self._sample = _sample_of(tensor)
        self._looks = 0
        self._is_written = False

    def are_seen(self, tensor: Tensor) -> bool:
        self._looks += 1
        if not self._is_written:
            is_due = self._looks & (self._looks - 1) == 0  # a look at the values waits for the device
            has_changed = is_due and not torch.equal(self._sample, _sample_of(tensor).to(self._sample))
            self._is_written = has_changed or private.version_of(tensor) != self._version
        return self._is_written


def _sample_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // _SAMPLED + 1 | 1].nan_to_num()


def _may_be_written(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_inference():
        return False
    if tensor.numel() <= _ALWAYS_COPIED:
        return True
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return _first_versions.setdefault(tensor, private.version_of(tensor)) != private.version_of(tensor)
    if tensor not in _writes:
        _writes[tensor] = _Writes(tensor)
    return _writes[tensor].are_seen(tensor)


def _frozen_weights(module: nn.Module) -> Iterator[Tensor]:
    """A module may keep an average in a weight that has no gradient, or in such an embedding, as codebooks do."""
    embeddings = (child for child in module.children() if isinstance(child, nn.Embedding))
    for owner in (module, *embeddings):
        for weight in private.own_parameters(owner).values():
            if type(weight) is nn.Parameter and not weight.requires_grad and weight.layout == torch.strided:
                yield weight


class _Remembered(NamedTuple):
    """This is what one module held."""

    module: "ref[nn.Module]"
    buffers: dict[str, Any]
    attributes: dict[str, Any]


class Snapshot:
    """This is what some modules held at one moment. It does not keep them alive."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules: list[_Remembered] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[Callable[[], object]] = []
        self.nbytes = 0
        for module in modules:
            remembered = _Remembered(ref(module), dict(private.own_buffers(module)), attributes(module))
            self._modules.append(remembered)
            for value in (*remembered.buffers.values(), *remembered.attributes.values()):
                self._keep(value)
            for weight in _frozen_weights(module):
                self._copy(weight)

    def _alive(self) -> Iterator[tuple[nn.Module, dict[str, Any], dict[str, Any]]]:
        for reference, buffers, own in self._modules:
            module = reference()
            if module is not None:
                yield module, buffers, own

    def _copy(self, tensor: Tensor) -> None:
        if id(tensor) not in self._copies and _may_be_written(tensor):
            self._copies[id(tensor)] = tensor, tensor.detach().clone()
            self.nbytes += tensor.nbytes

    def _keep(self, value: Any, *, inside: bool = False) -> None:
        if value is None or type(value) in (int, float, bool, str, tuple):
            return
        if isinstance(value, Tensor):
            if is_plain(value):
                self._copy(value)
        elif type(value) in _CONTAINERS:
            if not inside and len(value) <= _LONGEST_CONTAINER:
                self._containers.append((value, value.copy()))
                for item in value.values() if isinstance(value, dict) else value:
                    self._keep(item, inside=True)
        elif rewind := _rewinder(value):
            self._generators.append(rewind)

    def buffers(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives each floating buffer that the modules have now, beside what it held."""
        for module, before, _ in self._alive():
            for name, now in private.own_buffers(module).items():
                old = before.get(name)
                may_differ = now is not old or id(old) in self._copies
                if may_differ and old is not None and now is not None and is_plain(now) and now.is_floating_point():
                    yield now, self._value(old)

    def held(self, module: nn.Module, name: str) -> Tensor | None:
        old = next(((buffers | own).get(name) for each, buffers, own in self._alive() if each is module), None)
        return self._value(old) if isinstance(old, Tensor) else None

    def _value(self, tensor: Tensor) -> Tensor:
        return self._copies.get(id(tensor), (tensor, tensor))[1]

    def restore(self, *, values_only: bool = False) -> None:
        """With `values_only`, a trainer's own bookkeeping on the modules and the generators go on as they are."""
        for module, buffers, own in self._alive():
            private.own_buffers(module).update(buffers)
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
