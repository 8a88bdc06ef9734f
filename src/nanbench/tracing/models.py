"""The whole models that a step's modules belong to, so that each name is the one in its model's state dict."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nanbench.torch_compat import private
from nanbench.torch_compat.wrappers import unwrapped


class _Together(nn.Module):
    """This holds several models as one module."""

    def __init__(self, roots: list[nn.Module], loose: list[Tensor]) -> None:
        super().__init__()
        names = [type(root).__name__ for root in roots]
        for number, (name, root) in enumerate(zip(names, roots, strict=True)):
            self.add_module(f"{name}_{names[:number].count(name) + 1}" if names.count(name) > 1 else name, root)
        self.weights = nn.ParameterList(weight for weight in loose if isinstance(weight, nn.Parameter))


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), next(module.buffers(), None)) is not None


def _is_trainer(module: nn.Module) -> bool:
    """It holds the model, but the script's own `model` is inside it."""
    has_optimizer = any(issubclass(type(value), Optimizer) for value in vars(module).values())
    return has_optimizer and type(module).forward is nn.Module.forward and not private.own_parameters(module)


class Models:
    """`whole` is the one model, or else holds them all under their classes' names."""

    def __init__(
        self, modules: Iterable[nn.Module], weights: Iterable[Tensor] = (), among: Iterable[object] | None = None
    ) -> None:
        """The whole models are looked for `among` these objects, or else among all that are alive."""
        parts = {id(unwrapped(module)): None for module in modules}
        loose = {id(weight): weight for weight in weights}
        objects: Iterable[Any] = gc.get_objects() if among is None else among
        live = [each for each in objects if issubclass(type(each), nn.Module) and private.is_initialised(each)]
        trees = [
            (each, set(map(id, each.modules())))
            for each in live
            if unwrapped(each) is each and type(each) is not _Together and not _is_trainer(each)
        ]
        order = list(parts)
        roots: list[tuple[int, nn.Module]] = []
        for module, inside in sorted(trees, key=lambda tree: -len(tree[1])):
            own = (
                loose.keys() & map(id, module.parameters())
                if loose and "Parameter" not in type(module).__name__
                else set()
            )
            if inside & parts.keys() or own:
                roots.append((next((place for place, key in enumerate(order) if key in inside), len(order)), module))
                parts = {key: None for key in parts if key not in inside}
                loose = {key: weight for key, weight in loose.items() if key not in own}
        ordered = [root for _, root in sorted(roots, key=lambda root: root[0])]  # the same on every rank
        weighty = list(filter(_has_state, ordered))
        self.whole = weighty[0] if len(weighty) == 1 and not loose else _Together(ordered, list(loose.values()))
        self._are_several = len(weighty) > 1

    def split(self, name: str) -> tuple[str | None, str]:
        """Returns the model, if there are several, and the name within it."""
        if not isinstance(self.whole, _Together) or not name:
            return None, name
        model, _, own = name.partition(".")
        return model if self._are_several else None, own

    def owner(self, name: str) -> nn.Module:
        """Returns the model that has this module, or else the largest."""
        if not isinstance(self.whole, _Together):
            return self.whole
        largest = max(self.whole.children(), key=lambda each: sum(weight.numel() for weight in each.parameters()))
        if name:
            return self.whole.get_submodule(name.partition(".")[0])
        return largest

    def name_of(self, module: nn.Module | None, weight: Tensor | None = None) -> str | None:
        owners = (name.rpartition(".")[0] for name, each in self.whole.named_parameters() if each is weight)
        return next((name for name, each in self.whole.named_modules() if each is module), next(owners, None))
