"""Finding, by experiment on a replay, the weights that scale an attention's scores and change nothing else.

A candidate is a head's rows of a projection before the scores. It must pass two trials. With the scores cut out of
the graph, the loss must have no gradient for it. And a factor on it must lower that head's logits by that factor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.diagnosis.reruns import Rerun
from nanbench.remedies.qk_clip import HeadWeights
from nanbench.tracing.attention import Attention, AttentionFinder
from nanbench.tracing.observer import Observer
from nanbench.tracing.operations import Operation, Place

_PRODUCTS = ("Addmm", "Mm", "Bmm", "Convolution", "Linear")
_MOST_HEADS = 128
_MOST_PROJECTIONS = 4
_TRIAL_FACTORS = (0.8, 0.6)  # neighbours get different ones, so that a wrong order of heads shows
_TOLERANCE = 0.03  # of the largest logit


def head_weights(rerun: Rerun, place: Place) -> HeadWeights | None:
    """The names are those in the rerun's model."""
    rerun = replace(rerun.in_fp32, backward=False)
    with rerun.staged() as (model, batch):
        loss, attentions = _attentions(rerun, model, batch, place)
        if not attentions:
            return None
        logits = attentions[0].logits
        heads, projections = _exclusive_projections(model, loss, attentions)
    for size in range(len(projections), 0, -1) if len(projections) <= _MOST_PROJECTIONS else ():
        for chosen in combinations(projections, size):
            owners = {name: own for projection in chosen for name, own in projection.items()}
            proven = _proven(rerun, place, HeadWeights(owners, heads, 1), logits)
            if proven:
                return proven
    return None


def _attentions(rerun: Rerun, model: nn.Module, batch: Any, place: Place) -> tuple[Tensor, list[Attention]]:
    finder = AttentionFinder()
    found: list[Attention] = []

    def note(operation: Operation) -> None:
        attention = finder.find(operation)
        if attention and attention.place.key == place.key:
            found.append(attention)

    with Observer(note).observing():
        loss = rerun.loss_fn(model, batch)
    return loss, found


def _proven(rerun: Rerun, place: Place, candidate: HeadWeights, logits: Tensor) -> HeadWeights | None:
    by_head = torch.tensor(_TRIAL_FACTORS).repeat(candidate.heads)[: candidate.heads]
    with rerun.staged() as (model, batch):
        for name, factors in candidate.factors(by_head).items():
            weight = model.get_parameter(name)
            weight.data.mul_(factors.to(weight))
        after = candidate.peaks(_attentions(rerun, model, batch, place)[1][0].logits).cpu()
    before = candidate.peaks(logits).cpu()
    for degree in (1, 2):
        if (after - before * by_head**degree).abs().max() <= _TOLERANCE * before.max():
            return candidate._replace(degree=degree)
    return None


def _exclusive_projections(
    model: nn.Module, loss: Tensor, attentions: list[Attention]
) -> tuple[int, list[dict[str, Tensor]]]:
    """Gives the number of heads, and the projections of which each head has its own part, for its scores alone."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    groups = [group for group in _projections(attentions[0].sources) if all(id(each) in names for each in group)]
    weights = list({id(weight): weight for group in groups for weight in group}.values())
    if not weights:
        return 0, []
    by_head = _parts_by_head(attentions[0].sources, weights)
    for source in (source for each in attentions for source in each.sources if source.requires_grad):
        source.register_hook(torch.zeros_like)
    elsewhere = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    owners = {}
    for number, weight in enumerate(weights):
        heads = _owners([parts[number] for parts in by_head])
        if heads is not None and not (elsewhere[number] * (heads >= 0)).any():
            owners[id(weight)] = heads.cpu()
    exclusive = [group for group in groups if all(id(weight) in owners for weight in group if weight.dim() > 1)]
    found = [{names[id(each)]: owners[id(each)] for each in group if id(each) in owners} for group in exclusive]
    return len(by_head), list({tuple(projection): projection for projection in found}.values())


def _projections(sources: Sequence[Tensor]) -> Iterator[list[nn.Parameter]]:
    """Gives the weight and the bias of each that is nearest. A norm ends the search, as it undoes any scaling."""
    seen = set()
    waiting: list[tuple[Any, list[nn.Parameter]]] = [(source.grad_fn, []) for source in sources]
    while waiting:
        node, biases = waiting.pop()
        if node is None or node in seen or "Norm" in node.name():
            continue
        seen.add(node)
        own = _own_weights(node) if len(node.next_functions) > 1 else []
        if node.name().startswith(_PRODUCTS) and any(weight.dim() > 1 for weight in own):
            yield [*own, *biases]
        else:
            added = [weight for weight in own if weight.dim() == 1 and node.name().startswith("Add")]
            waiting += [(operand, added or biases) for operand, _ in node.next_functions]


def _own_weights(node: Any) -> list[nn.Parameter]:
    """Gives those that are its direct operands, but for a cast or a change of shape."""
    found = []
    for operand, _ in node.next_functions:
        while operand is not None and len(inputs := [each for each, _ in operand.next_functions if each]) == 1:
            operand = inputs[0]
        weight = getattr(operand, "variable", None)
        if isinstance(weight, nn.Parameter):
            found.append(weight)
    return found


def _parts_by_head(sources: Sequence[Tensor], weights: list[nn.Parameter]) -> list[list[Tensor]]:
    """Gives, for each head, the elements of each weight that its scores have a gradient for."""
    matrices = [source.flatten(0, -3) for source in sources if source.requires_grad]

    def parts_of(number: int) -> list[Tensor]:
        chosen = [each[number % len(each)] for each in matrices]
        # The pulls have both signs, or a bias that shifts a whole row would cancel.
        pulls = [torch.arange(1, each.numel() + 1).sin().view(each.shape).to(each) for each in chosen]
        gradients = torch.autograd.grad(
            chosen, weights, pulls, retain_graph=True, allow_unused=True, materialize_grads=True
        )
        return [gradient != 0 for gradient in gradients]

    def is_alike(these: list[Tensor], those: list[Tensor]) -> bool:
        shared = sum(int((this & that).sum()) for this, that in zip(these, those, strict=True))
        return shared > 0.9 * sum(int(this.sum()) for this in these)

    parts = [parts_of(0)]
    while len(parts) < min(len(matrices[0]), _MOST_HEADS):
        following = parts_of(len(parts))
        if is_alike(parts[0], following):
            break
        parts.append(following)
    return parts if len(matrices[0]) % len(parts) == 0 else parts[:1]


def _owners(parts: list[Tensor]) -> Tensor | None:
    """Gives the head of each row or column of one weight, or None if two heads share one."""
    shape = parts[0].shape
    others = [[other for other in range(len(shape)) if other != axis] for axis in range(len(shape))]
    choices = [torch.stack([part.any(axes, keepdim=True) if axes else part for part in parts]) for axes in others]
    lines = min((each for each in choices if each[0].numel() > 1 or len(choices) == 1), key=_share, default=choices[0])
    if lines.sum(0).max() != 1:
        return None
    return torch.where(lines.any(0), lines.int().argmax(0), -1)


def _share(lines: Tensor) -> float:
    return float(lines.float().mean())
