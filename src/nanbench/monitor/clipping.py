"""Holding growing attention scores down, by scaling back the head's query and key weights after the update.

This is QK-clip, from Kimi K2's report. Here the weights are found by experiment: they are the nearest to the scores,
and a head's rows are those that its scores have a gradient for.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanbench.detectors.attention import Attention
from nanbench.detectors.detector import Run
from nanbench.detectors.growth import Climb
from nanbench.precision.nested import scalar

LIMIT = 100
_PRODUCTS = ("Addmm", "Mm", "Bmm", "Convolution", "Linear")
_SOONEST, _LATEST, _MOST_HEADS = 2, 32, 128
Factors = dict[nn.Parameter, Tensor]  # for each of its rows


def _own_weights(node: Any) -> list[nn.Parameter]:
    """Those that are its direct operands, but for a cast or a change of shape."""
    found = []
    for operand, _ in node.next_functions:
        while operand is not None and len(inputs := [each for each, _ in operand.next_functions if each]) == 1:
            operand = inputs[0]
        if isinstance(weight := getattr(operand, "variable", None), nn.Parameter):
            found.append(weight)
    return found


def _nearest_weights(sources: Sequence[Tensor]) -> list[nn.Parameter]:
    """A projection ends the search, and so does a norm, which would undo any scaling before it."""
    found, seen, waiting = dict[int, nn.Parameter](), set(), [source.grad_fn for source in sources]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        own = _own_weights(node) if len(node.next_functions) > 1 else []
        found |= {id(weight): weight for weight in own}
        is_projection = node.name().startswith(_PRODUCTS) and any(weight.dim() > 1 for weight in own)
        if not (is_projection or "Norm" in node.name()):
            waiting += [operand for operand, _ in node.next_functions]
    return list(found.values())


def as_rows(tensor: Tensor) -> Tensor:
    rows = next((size for size in tensor.shape if size > 1), 1)
    return tensor.view(rows, -1)


class _Heads(NamedTuple):
    weights: list[nn.Parameter]
    rows: list[list[Tensor]]  # by head, which rows of each weight are its own

    @classmethod
    def of(cls, sources: Sequence[Tensor]) -> "_Heads":
        if not (weights := _nearest_weights(sources)):
            return cls([], [])
        matrices = [source.flatten(0, -3) for source in sources]

        def rows_of(number: int) -> list[Tensor]:
            parts = [each[number % len(each)] for each in matrices]
            # Of both signs, or a bias that shifts a whole row would cancel.
            pulls = [
                torch.arange(1, part.numel() + 1, device=part.device).sin().view(part.shape).to(part.dtype) * 2**-6
                for part in parts
            ]
            gradients = torch.autograd.grad(
                parts, weights, pulls, retain_graph=True, allow_unused=True, materialize_grads=True
            )
            return [(as_rows(gradient.contiguous()) != 0).any(1) for gradient in gradients]

        def is_alike(these: list[Tensor], those: list[Tensor]) -> bool:
            shared = sum(int((this & that).sum()) for this, that in zip(these, those, strict=True))
            return 2 * shared > sum(int(this.sum()) for this in these)

        rows = [rows_of(0)]
        while len(rows) < min(len(matrices[0]), _MOST_HEADS) and not is_alike(rows[0], following := rows_of(len(rows))):
            rows.append(following)
        if len(matrices[0]) % len(rows) or not is_alike(rows[-1], rows_of(len(matrices[0]) - 1)):  # another layout
            return cls(weights, [[torch.ones_like(each) for each in rows[0]]])
        return cls(weights, rows)


class ScoreClipper:
    def __init__(self, run: Run) -> None:
        self._run, self._gap, self._was_sampled = run, _SOONEST, False
        self._heads: dict[int, _Heads] = {}
        self._over: list[tuple[Climb, Attention]] = []

    def note(self, climb: Climb, attention: Attention) -> None:
        """Inside a sampled forward pass. A large score that has not grown is left alone."""
        self._was_sampled = True
        if climb.has_grown and scalar(attention.logits.max()) > LIMIT:
            self._over.append((climb, attention if id(climb) not in self._heads else attention._replace(sources=[])))

    def factors(self, *, is_wanted: bool) -> Factors:
        """After each forward pass, while its graph is open."""
        over, self._over, found = self._over if is_wanted else [], [], Factors()
        if is_wanted and self._was_sampled:
            self._gap = _SOONEST if over else min(2 * self._gap, _LATEST)
            self._run.ask_for_sample(self._gap)
        self._was_sampled = False
        for climb, attention in over:
            if id(climb) not in self._heads:
                with torch.enable_grad():
                    self._heads[id(climb)] = _Heads.of(attention.sources)
            for weight, factors in _factors(self._heads[id(climb)], attention.logits):
                found[weight] = factors.minimum(found.get(weight, factors))
        return found


def _factors(heads: _Heads, logits: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """A score is a product of the two, so each takes the root."""
    count = len(heads.rows)
    if not count or len(logits) % count:
        return
    for rows, peak in zip(heads.rows, logits.view(-1, count).amax(0).tolist(), strict=True):
        for weight, own in zip(heads.weights, rows, strict=True) if peak > LIMIT else ():
            yield weight, torch.where(own, (LIMIT / peak) ** 0.5, 1.0)


def master_of(weight: Tensor, weights: Sequence[Tensor], trained: Sequence[Tensor]) -> Tensor | None:
    """The optimizer's own copy of it, or its part of a flat one. Ask between updates, when the two agree."""
    if any(weight is each for each in trained):
        return weight.data
    place = next(number for number, each in enumerate(weights) if each is weight)
    start = sum(each.numel() for each in weights[:place] if each.requires_grad)
    for master in (each.data for each in trained):
        part = master if master.numel() == weight.numel() else master.flatten()[start : start + weight.numel()]
        if part.numel() == weight.numel() and torch.equal(part.view_as(weight).to(weight.dtype), weight):
            return part.view_as(weight)
    return None
