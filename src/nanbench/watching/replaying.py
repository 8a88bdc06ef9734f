"""Turning a part of the tape into a model, a batch and a `loss_fn`, which the diagnosis takes as it would a user's."""

import gc
import io
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nanbench.diagnosis.exceptions import first_line
from nanbench.diagnosis.reruns import Rerun
from nanbench.diagnosis.sites import call_as_if_from
from nanbench.diagnosis.state import random_state, set_random_state
from nanbench.precision.nested import map_tensors, tensors_in
from nanbench.precision.wrappers import unwrapped
from nanbench.watching.tape import Constant, Node, Output, outputs_of


@contextmanager
def unnoticed() -> Iterator[None]:
    """The script's output and random numbers stay what they would have been."""
    randomness, disabled = random_state(), logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.inference_mode(False), torch.autograd.set_detect_anomaly(False):
                yield
    finally:
        logging.disable(disabled)
        set_random_state(randomness)


def models_of(modules: Iterable[nn.Module], weights: Iterable[Tensor]) -> nn.Module:
    """The whole models that these belong to, so that names are those of a state dict. Several go by their classes."""
    parts, loose = {id(unwrapped(module)) for module in modules}, {id(weight): weight for weight in weights}
    live = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    trees = [(module, {id(part) for part in module.modules()}) for module in live if unwrapped(module) is module]
    roots: list[nn.Module] = []
    for module, inside in sorted(trees, key=lambda tree: -len(tree[1])):
        own = loose.keys() & map(id, module.parameters())
        if (inside & parts or own) and not isinstance(module, _Models):
            roots.append(module)
            parts, loose = parts - inside, {key: weight for key, weight in loose.items() if key not in own}
    weighty = [root for root in roots if root.state_dict()]
    return weighty[0] if len(weighty) == 1 and not loose else _Models(roots, list(loose.values()))


class _Models(nn.Module):
    def __init__(self, roots: list[nn.Module], loose: list[Tensor]) -> None:
        super().__init__()
        names = [type(root).__name__ for root in roots]
        for number, (name, root) in enumerate(zip(names, roots, strict=True)):
            self.add_module(f"{name}_{names[:number].count(name) + 1}" if names.count(name) > 1 else name, root)
        self.weights = nn.ParameterList(weight for weight in loose if isinstance(weight, nn.Parameter))


class _HalfSpy(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.dtypes.update(tensor.dtype for tensor in tensors_in(result))
        return result


class Replay:
    """Of one node and all that led to it. Without a `place`, the node is a call that raised."""

    def __init__(self, node: Node, place: int | None, model: nn.Module, *, backward: bool) -> None:
        self.node, self.model, self._place, self._backward = node, model, place, backward
        self.nodes = node.ancestry()
        self.constants: dict[str, Constant] = {}
        for each in self.nodes:
            callee = (
                type(each.callee).__name__
                if isinstance(each.callee, nn.Module)
                else getattr(each.callee, "__name__", "a call")
            )
            for number, source in enumerate(each.sources, 1):
                if isinstance(source, Constant) and source not in self.constants.values():
                    name = f"tensor {number} given to {callee}"
                    self.constants[name + " (again)" * sum(other.startswith(name) for other in self.constants)] = source
        self._names = {constant: name for name, constant in self.constants.items()}
        self._stand_ins: dict[int, Tensor] = {}
        self.refusal: str | None = None

    @property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(unwrapped(node.callee) for node in self.nodes if isinstance(node.callee, nn.Module)))

    @contextmanager
    def opened(self, loss_scale: float) -> Iterator[Rerun]:
        """The step as the script ran it, on stand-ins for the weights. So DDP, hooks and open graphs notice nothing."""
        before = {(id(shot.table), shot.name): shot.before for node in self.nodes[::-1] for shot in node.buffers}
        with unnoticed(), ExitStack() as restore:
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._swap(module, before, restore)
            batch = {name: constant.value for name, constant in self.constants.items()}
            rerun = Rerun(
                self.model, self._loss, batch, "fp32", loss_scale, False, backward=self._backward, as_written="fp32"
            )
            with suppress(Exception), _HalfSpy() as spy:
                replace(rerun, backward=False).run()
            precision = "fp16" if torch.float16 in spy.dtypes else "bf16" if torch.bfloat16 in spy.dtypes else "fp32"
            yield replace(rerun, precision=precision, as_written=precision)

    def _swap(self, module: nn.Module, before: dict[tuple[int, str], Tensor], restore: ExitStack) -> None:
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            restore.callback(table.update, dict(table))
            for name, tensor in table.items():
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    value = before.get((id(table), name), tensor).data
                    twin = nn.Parameter(value, tensor.requires_grad) if table is module._parameters else value
                    table[name] = self._stand_ins.setdefault(id(tensor), twin)
        for value in vars(module).values():
            if isinstance(value, torch.Generator):
                restore.callback(value.set_state, value.get_state())

    def _loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        made: dict[Node, list[Tensor]] = {}

        def value_of(source: Output | Constant | nn.Parameter) -> Tensor:
            if isinstance(source, Output):
                return made[source.node][source.place]
            return (
                batch[self._names[source]] if isinstance(source, Constant) else self._stand_ins.get(id(source), source)
            )

        try:
            for node in self.nodes:
                made[node] = _run(node, iter([value_of(source) for source in node.sources]))
        except Exception as error:
            self.refusal = first_line(error)
            raise
        if self._place is None:
            return torch.zeros(())
        output = made[self.node][self._place]
        return (
            output.sum()
            if output.numel() == 1
            else output.masked_fill(~(output.isnan() | (output == math.inf)), 0).sum()
        )


def _run(node: Node, values: Iterator[Tensor]) -> list[Tensor]:
    if node.expired:
        raise RuntimeError("the update had more calls than the watch keeps")
    args, kwargs = map_tensors(lambda _: next(values), node.template)
    if node.loss_scale is not None:
        return tensors_in(args)
    if node.randomness:
        set_random_state(node.randomness)
    callee = node.callee
    if isinstance(callee, nn.Module) and (callee := unwrapped(callee)).training != node.training:
        callee.train(node.training)
    with ExitStack() as restore, node.regions.entered():
        for generator in (value for value in kwargs.values() if isinstance(value, torch.Generator)):
            restore.callback(generator.set_state, generator.get_state())
        result = call_as_if_from(node.location, callee, *args, **kwargs)
    return outputs_of(getattr(callee, "__name__", ""), args, result)
