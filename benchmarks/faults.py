"""Small models that fail as speech models do in the field, and healthy ones that only look as if they might.

These are constructed faults, for testing and comparing diagnosis tools. None enters the benchmark's NaN tables.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, FRAMES, WIDTH, BAD = 4, 12, 8, 2


class Apply(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class SelfAttention(nn.Module):
    def __init__(self, hide: Callable[[Tensor, Tensor], Tensor], gain: float = 1) -> None:
        super().__init__()
        self.query, self.hide = nn.Linear(WIDTH, WIDTH), hide
        self.query.weight.data *= gain

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        query = self.query(x)
        return self.hide(query @ query.mT / WIDTH**0.5, padding[:, None]).softmax(-1) @ x


class Net(nn.Module):
    """`suspect` lies between healthy layers, so that a tool has wrong places to name."""

    def __init__(self, suspect: nn.Module, *, first: bool = False) -> None:
        super().__init__()
        self.embed = nn.Identity() if first else nn.Linear(WIDTH, WIDTH, bias=False)
        self.suspect = suspect
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, *extra: Tensor) -> Tensor:
        return self.head(self.norm(self.suspect(self.embed(x), *extra)))


class WithLoss(nn.Module):
    def __init__(self, net: nn.Module, criterion: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.criterion = net, Apply(criterion)

    def forward(self, x: Tensor, *extra: Tensor) -> Tensor:
        return self.criterion(self.net(x), *extra)


def mean_square(model: nn.Module, batch: Any) -> Tensor:
    return model(*batch).float().square().mean()


def own_loss(model: nn.Module, batch: Any) -> Tensor:
    return model(*batch)


@dataclass
class Case:
    """`module` is None for a healthy model."""

    model: nn.Module
    batch: tuple[Tensor, ...]
    module: str | None = None
    phase: str = "forward"
    fails_in_fp32: bool = True
    samples: list[int] = field(default_factory=list)
    precision: str = "fp16"
    loss_scale: float = 1
    loss_fn: Callable[[Any, Any], Tensor] = mean_square


def _frames(bad: float | None = None) -> Tensor:
    x = torch.randn(BATCH, FRAMES, WIDTH)
    if bad is not None:
        x[BAD] = bad
    return x


def _padding(shortest: int) -> Tensor:
    """As integers, because DebugUnderflowOverflow crashes on a boolean input."""
    return (torch.arange(FRAMES) >= torch.tensor([FRAMES, 9, shortest, 7])[:, None]).long()


def _minus_inf(scores: Tensor, padding: Tensor) -> Tensor:
    return scores.masked_fill(padding.bool(), -torch.inf)


def _ctc(longest: int, *, zero_infinity: bool) -> Case:
    def criterion(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        frames = torch.full_like(counts, FRAMES)
        return F.ctc_loss(
            logits.float().log_softmax(-1).transpose(0, 1), labels, frames, counts, zero_infinity=zero_infinity
        )

    batch = _frames(), torch.ones(BATCH, 8, dtype=torch.long), torch.tensor([3, 4, longest, 2])
    return Case(WithLoss(Net(nn.Identity()), criterion), batch, loss_fn=own_loss)


def _contrastive(logits: Tensor) -> Tensor:
    """wav2vec 2.0's layout: the target first, and its second copy at -inf."""
    return torch.cat([logits[..., :1], logits.index_fill(-1, torch.tensor([0]), -torch.inf)], -1)


def _first_class(model: nn.Module, batch: Any) -> Tensor:
    return -model(*batch).float().log_softmax(-1)[..., 0].mean()


def silent_audio() -> Case:
    normalise = Apply(lambda x: (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True))
    return Case(Net(normalise, first=True), (_frames(0),), "suspect", samples=[BAD])


def log_of_zero() -> Case:
    return Case(Net(Apply(lambda x: x.square().log()), first=True), (_frames(0),), "suspect", samples=[BAD])


def square_root_of_zero() -> Case:
    return Case(Net(Apply(lambda x: (x.float() ** 2).sqrt())), (_frames(0),), "suspect", "backward", samples=[BAD])


def infeasible_ctc() -> Case:
    case = _ctc(8, zero_infinity=False)
    case.module, case.samples = "criterion", [BAD]
    return case


def nan_in_the_input() -> Case:
    return Case(Net(nn.Identity()), (_frames(torch.nan),), "", "input", samples=[BAD])


def fully_masked_row() -> Case:
    return Case(Net(SelfAttention(_minus_inf)), (_frames(), _padding(0)), "suspect", samples=[BAD])


def large_mask_constant() -> Case:
    attention = SelfAttention(lambda scores, padding: scores.add_(padding * -1e9))
    return Case(Net(attention), (_frames(), _padding(0)), "suspect", fails_in_fp32=False, samples=[BAD])


def score_overflow() -> Case:
    return Case(Net(SelfAttention(_minus_inf, gain=500)), (_frames(), _padding(5)), "suspect", fails_in_fp32=False)


def activation_growth() -> Case:
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    for index in (0, 2):
        layers[index].weight.data *= 2000
    return Case(Net(layers), (_frames(),), "suspect.2", fails_in_fp32=False)


def saturated_sigmoid() -> Case:
    def criterion(logits: Tensor) -> Tensor:
        nats = -(1 - (logits + 7).sigmoid()).log()
        return nats[nats.isfinite()].mean()

    model = WithLoss(Net(nn.Identity()), criterion)
    return Case(model, (_frames(),), "criterion", "backward", fails_in_fp32=False, precision="bf16", loss_fn=own_loss)


def poisoned_statistics() -> Case:
    model = Net(nn.BatchNorm1d(FRAMES))
    model(_frames(torch.nan))
    return Case(model, (_frames(),), "suspect", "state")


def loss_scale_too_high() -> Case:
    return Case(Net(nn.Identity()), (_frames(),), "head", "backward", fails_in_fp32=False, loss_scale=2**20)


def fault_after_a_harmless_infinity() -> Case:
    logits = nn.Sequential(Apply(_contrastive), nn.Softmax(-1), Apply(lambda x: x[..., 1:].log() * x[..., 1:]))
    return Case(Net(logits), (_frames(),), "suspect.2")


def padding_mask() -> Case:
    return Case(Net(SelfAttention(_minus_inf)), (_frames(), _padding(3)))


def mask_made_by_a_logarithm() -> Case:
    attention = SelfAttention(Apply(lambda scores, padding: scores + (1 - padding).float().log()))
    return Case(Net(attention), (_frames(), _padding(3)))


def deliberate_infinite_logit() -> Case:
    return Case(nn.Sequential(Net(nn.Identity()), Apply(_contrastive)), (_frames(),), loss_fn=_first_class)


def feasible_ctc() -> Case:
    return _ctc(5, zero_infinity=False)


def ctc_with_zero_infinity() -> Case:
    return _ctc(8, zero_infinity=True)


FAULTS = (
    silent_audio,
    log_of_zero,
    square_root_of_zero,
    infeasible_ctc,
    nan_in_the_input,
    fully_masked_row,
    large_mask_constant,
    score_overflow,
    activation_growth,
    saturated_sigmoid,
    poisoned_statistics,
    loss_scale_too_high,
    fault_after_a_harmless_infinity,
)
HEALTHY = (padding_mask, mask_made_by_a_logarithm, deliberate_infinite_logit, feasible_ctc, ctc_with_zero_infinity)


def build(make: Callable[[], Case]) -> Case:
    torch.manual_seed(0)
    return make()
