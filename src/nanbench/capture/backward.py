"""Where a backward pass begins, and the loss scale in it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanbench.capture.ranks import Ranks
from nanbench.capture.tape import AutocastState, Node, Output
from nanbench.torch_compat.nested import scalar
from nanbench.tracing.weak import WeakList

_PRODUCTS = frozenset(("mul", "__mul__", "__rmul__", "mul_", "__imul__"))


class BackwardStart(NamedTuple):
    """This is the part of the tape that a backward pass goes through."""

    output: Output
    autocast: AutocastState  # of the call of `backward`
    nodes: list[Node]

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.is_model_call]

    @property
    def loss_location(self) -> str | None:
        return next((node.location for node in self.nodes[::-1] if node.scale is None), None)


@dataclass(frozen=True, eq=False)
class BackwardPass:
    """This is one backward pass. Without its `start` it can be judged, but not run again."""

    loss: Tensor  # without the scale
    weights: Iterable[Tensor]
    scale: Tensor | float | None = None
    is_scale_a_guess: bool = False  # no scaler applied it, so it may only be a weight of the loss
    start: BackwardStart | None = None

    @property
    def calls(self) -> list[Node]:
        return self.start.calls if self.start else []

    @property
    def ranks(self) -> Ranks | None:
        """These are the ranks that take it together, if they all do."""
        return next(filter(None, (call.ranks for call in self.calls)), None)

    @property
    def trained_weights(self) -> list[Tensor]:
        """A teacher that is called without gradients is no part of this training."""
        idle = [module for call in self.calls if not call.autocast.gradients for module in call.modules]
        busy = [module for call in self.calls if call.autocast.gradients for module in call.modules]
        passive = {id(weight) for module in idle if module not in busy for weight in module.parameters()}
        return [weight for weight in self.weights if weight.requires_grad and id(weight) not in passive]


def depends_on_scale(nodes: list[Node]) -> bool:
    """A penalty on a gradient that was taken through the scaler overflows with the scale, as a gradient does."""
    taken = (node for node in nodes if node.function is torch.autograd.grad)
    return any(earlier.scale is not None for node in taken for earlier in node.ancestry())


class ScalesByHand:
    """A loop with a scaler of its own multiplies its loss by a large number, a power of two, or a tensor of one."""

    def __init__(self) -> None:
        self._lines: set[str | None] = set()  # a scale can sink, and is still one

    def note(self, node: Node, args: tuple[Any, ...]) -> None:
        """Call it before the call."""
        if node.name in _PRODUCTS and len(args) == 2:
            loss, factor = args if getattr(args[0], "requires_grad", False) else args[::-1]
            is_factor = isinstance(factor, int | float) or (
                isinstance(factor, Tensor) and factor.numel() == 1 and not factor.requires_grad
            )
            if is_factor and isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
                node.unscaled = loss.detach().clone()
                node.factor = factor.clone() if isinstance(factor, Tensor) else factor

    def find(self, last: Node) -> Node | None:
        """Finds, among the last few calls before the backward pass, the one that may scale the loss."""
        node = last
        for _ in range(3):
            outputs = [source for source in node.sources if isinstance(source, Output)]
            if len(outputs) != 1 or node.is_model_call:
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


def backward_pass(
    output: Output, loss: Tensor, weights_of: Callable[[BackwardStart], list[Tensor]], by_hand: ScalesByHand
) -> BackwardPass:
    start = BackwardStart(output, AutocastState.now(), output.node.ancestry())
    weights = WeakList(weights_of(start))
    scaled = next((node for node in start.nodes[::-1] if node.scale is not None), None) or by_hand.find(output.node)
    if scaled is None or scaled.unscaled is None:
        return BackwardPass(loss.detach(), weights, start=start)
    return BackwardPass(scaled.unscaled, weights, scaled.scale, scaled.factor is not None, start)


def weighted_sum(tensors: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """What a backward pass from several tensors, or from a given gradient, is the backward pass of."""
    pairs = zip(tensors, gradients, strict=True)
    return torch.stack([(each if given is None else each * given).float().sum() for each, given in pairs]).sum()
