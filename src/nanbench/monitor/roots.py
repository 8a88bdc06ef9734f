"""Where a backward pass begins, and the loss scale in it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanbench.monitor.tape import Node, Output, Regions
from nanbench.precision.nested import scalar

_PRODUCTS = frozenset(("mul", "__mul__", "__rmul__", "mul_", "__imul__"))


class Root(NamedTuple):
    output: Output
    loss: Tensor  # unscaled
    scale: Tensor | float | None
    regions: Regions  # of the call of `backward`
    nodes: list[Node]

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.modules]

    @property
    def is_inside_autocast(self) -> bool:
        return any(self.regions.dtypes)


def depends_on_scale(nodes: list[Node]) -> bool:
    """A penalty on a gradient that was taken through the scaler overflows with the scale, as a gradient does."""
    taken = (node for node in nodes if node.callee is torch.autograd.grad)
    return any(earlier.scale is not None for node in taken for earlier in node.ancestry())


class ScalesByHand:
    """A loop with a scaler of its own multiplies its loss by a large number, a power of two, or a tensor of one."""

    def __init__(self) -> None:
        self._lines: set[str | None] = set()  # a scale can sink, and is still one

    def note(self, node: Node, args: tuple[Any, ...]) -> None:
        """Before the call."""
        if getattr(node.callee, "__name__", "") in _PRODUCTS and len(args) == 2:
            loss, factor = args if getattr(args[0], "requires_grad", False) else args[::-1]
            is_factor = isinstance(factor, int | float) or (
                isinstance(factor, Tensor) and factor.numel() == 1 and not factor.requires_grad
            )
            if is_factor and isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
                node.unscaled, node.factor = (
                    loss.detach().clone(),
                    factor.clone() if isinstance(factor, Tensor) else factor,
                )

    def find(self, last: Node) -> Node | None:
        """Among the last few calls before the backward pass, the one that scales the loss."""
        node = last
        for _ in range(3):
            outputs = [source for source in node.sources if isinstance(source, Output)]
            if len(outputs) != 1 or node.modules:
                break
            if node.factor is not None and (node.location in self._lines or _is_a_scale(node.factor)):
                self._lines.add(node.location)
                node.scale = node.factor
                return node
            node = outputs[0].node
        return None


def _is_a_scale(factor: Tensor | float) -> bool:
    if isinstance(factor, Tensor):  # on a GPU, reading it would wait
        return not factor.is_cpu or _is_a_scale(scalar(factor.reshape(())))
    return 256 <= factor < 2**64 or (factor > 2 and math.log2(factor).is_integer())


def root_of(output: Output, loss: Tensor, by_hand: ScalesByHand) -> Root:
    nodes = output.node.ancestry()
    scaled = next((node for node in nodes[::-1] if node.scale is not None), None) or by_hand.find(output.node)
    if scaled is None or scaled.unscaled is None:
        return Root(output, loss.detach(), None, Regions.now(), nodes)
    return Root(output, scaled.unscaled, scaled.scale, Regions.now(), nodes)


def weighted_sum(tensors: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """What a backward pass from several tensors, or from a given gradient, is the backward pass of."""
    pairs = zip(tensors, gradients, strict=True)
    return torch.stack([(each if given is None else each * given).float().sum() for each, given in pairs]).sum()
