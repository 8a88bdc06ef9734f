"""Holding the user's modules and tensors without keeping them alive."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar
from weakref import WeakValueDictionary, ref

from torch import nn

T = TypeVar("T")


class WeakList(Generic[T]):
    """It gives those of its items that are still alive, in their order."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._references = list(map(ref, items))

    def __iter__(self) -> Iterator[T]:
        return iter([item for reference in self._references if (item := reference()) is not None])


class WeakIdSet(Generic[T]):
    """It goes by identity, as a tensor's `==` compares its values."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items: WeakValueDictionary[int, T] = WeakValueDictionary()
        self.update(items)

    def update(self, items: Iterable[T]) -> None:
        self._items.update((id(item), item) for item in items)

    def __contains__(self, item: object) -> bool:
        return id(item) in self._items

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._items.values()))

    def __len__(self) -> int:
        return len(self._items)


class ModuleReference:
    """It keeps a module only if that has no weights, as a criterion that is built in place has none.

    A Sequential may be a slice that was made for one call. It is made again if its layers are still alive.
    """

    def __init__(self, module: nn.Module, *, has_weights: bool) -> None:
        self._reference = ref(module)
        self._kept = None if has_weights else module
        self._layers = None
        if has_weights and type(module) is nn.Sequential:
            self._layers = [ModuleReference(each, has_weights=holds_weights(each)) for each in module]

    def __call__(self) -> nn.Module | None:
        module = self._reference()
        if module is not None or self._layers is None:
            return module
        layers = [layer for reference in self._layers if (layer := reference()) is not None]
        if len(layers) < len(self._layers):
            return None
        self._kept = nn.Sequential(*layers)
        self._reference = ref(self._kept)
        return self._kept


def holds_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
