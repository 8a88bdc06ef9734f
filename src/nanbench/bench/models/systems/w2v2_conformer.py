"""wav2vec 2.0 (Baevski et al., 2020) with a Conformer encoder: contrastive pre-training, then CTC."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.systems import (
    W2v2Settings,
)
from nanbench.bench.models.attention import Attention, padding_mask
from nanbench.bench.models.conformer import ConformerBlock
from nanbench.bench.models.ctc import CtcSystem, ctc_nats, log_probabilities
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.gauge import Gauge
from nanbench.bench.models.masked_speech import FEATURE_PENALTY, MaskedFrontEnd, contrastive_nats, cosine_logits
from nanbench.bench.models.positions import RelativePositions, RotaryInput
from nanbench.bench.models.system import Batch, Loss, Step, Task
from nanbench.bench.models.transformer import surviving
from nanbench.precision.policy import at_least_fp32

_DIVERSITY_WEIGHT = 0.1
_GROUPS = 2


class _Guess(NamedTuple):
    """These are the logits of each masked frame, and what is added to its loss."""

    target: Tensor
    distractors: Tensor
    duplicate: Tensor
    penalty: Tensor


class GumbelQuantiser(nn.Module):
    """This picks one code from each group for every frame."""

    def __init__(self, channels: int, codes: int, width: int) -> None:
        super().__init__()
        self.choose = nn.Linear(channels, _GROUPS * codes)
        nn.init.normal_(self.choose.weight)
        nn.init.zeros_(self.choose.bias)
        self.vectors = nn.Parameter(torch.rand(_GROUPS, codes, width // _GROUPS))
        self.perplexity = Gauge("code_perplexity")

    def forward(self, x: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the chosen vectors, their codes (batch, frames, groups), and the codebook's unused share."""
        logits = at_least_fp32(self.choose(x)).unflatten(-1, (_GROUPS, -1))
        usage = logits.softmax(-1).mean((0, 1))
        perplexity = self.perplexity((-(usage * (usage + 1e-7).log()).sum(-1)).exp().sum())
        choices = F.gumbel_softmax(logits, temperature, hard=True).to(x.dtype)
        vectors = torch.einsum("bfgc,gcw->bfgw", choices, self.vectors).flatten(2)
        return vectors, choices.argmax(-1), 1 - perplexity / usage.numel()


def equal_counts(masked: Tensor) -> Tensor:
    """Unmasks frames at random until every utterance has as many as the one with fewest."""
    kept = (torch.rand(masked.shape, device=masked.device) + masked).topk(int(masked.sum(1).min())).indices
    return torch.zeros_like(masked).scatter(1, kept, True)


def _block(config: W2v2Settings) -> ConformerBlock:
    width = config.width
    heads = config.heads
    dropout = config.dropout
    relative = config.positions == "relative"
    positions = RelativePositions(width, heads, query_biases=True) if relative else RotaryInput(heads)
    attention = Attention(width, heads, config.attention, positions, dropout=dropout)
    return ConformerBlock(
        attention,
        width,
        width,
        expansion=config.inner / width,
        kernel=config.kernel,
        dropout=dropout,
        convolution_bias=False,
    )


class Model(CtcSystem):
    """This is the Conformer encoder, with a head for each of its two stages."""

    Config = W2v2Settings

    def __init__(self, config: W2v2Settings, task: Task) -> None:
        super().__init__(config, task)
        self.config = config
        self.front_end = MaskedFrontEnd(config.front_end, config.masks, config.width, config.dropout)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_block(config) for _ in range(config.blocks))
        self.quantiser = GumbelQuantiser(config.front_end.channels[-1], config.codes, config.final_width)
        self.project_context = nn.Linear(config.width, config.final_width)
        self.project_target = nn.Linear(config.final_width // _GROUPS * _GROUPS, config.final_width)
        self.head = nn.Linear(config.width, task.vocabulary)

    def encode(self, x: Tensor, lengths: Tensor) -> Tensor:
        attention_mask = padding_mask(lengths, x.shape[1])
        x = self.dropout(self.norm(x.masked_fill(attention_mask[:, 0].mT, 0)))
        for block in surviving(self.blocks, self.config.layer_drop, self.training):
            x = block(x, attention_mask)
        return x

    def ctc_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.front_end(batch, pretraining=False)
        context = self.encode(self.front_end.encoder_input(features), features.lengths)
        return log_probabilities(self.head(context)), features.lengths

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        if step.pretraining:
            yield self._contrastive_loss(batch, max(0.5, 2 * (self.config.final_temperature / 2) ** step.progress))
        else:
            yield Loss(ctc_nats(*self.ctc_log_probs(batch), batch).sum(), len(batch["sound"]))

    def held_out_pretraining(self, batch: Batch) -> tuple[Loss, float]:
        # Duplicates stay in as distractors, or a codebook that has collapsed would score best of all.
        guess = self._guess(batch, self.config.final_temperature)
        nats = contrastive_nats(guess.target, guess.distractors, torch.zeros_like(guess.duplicate), None)
        return Loss(nats, guess.target.numel()), guess.target.numel() * math.log(self.config.distractors + 1)

    def _contrastive_loss(self, batch: Batch, temperature: float) -> Loss:
        guess = self._guess(batch, temperature)
        nats = contrastive_nats(guess.target, guess.distractors, guess.duplicate, self.config.masks.duplicate_logit)
        return Loss(nats + guess.target.numel() * guess.penalty, guess.target.numel())

    def _guess(self, batch: Batch, temperature: float) -> _Guess:
        features = self.front_end(batch, pretraining=True)
        masked = equal_counts(self.front_end.pretraining_mask(features))
        context = self.encode(self.front_end.encoder_input(features, masked), features.lengths)
        size = len(masked)
        frames = int(masked[0].sum())
        targets, codes, unused = self.quantiser(
            self.dropout(features.normed[masked]).view(size, frames, -1), temperature
        )
        logits = cosine_logits(
            self.project_context(context[masked]).view(size, frames, -1), self.project_target(targets)
        )

        own = torch.arange(frames, device=masked.device)[:, None]
        steps = torch.randint(1, max(2, frames), (size, frames, self.config.distractors), device=masked.device)
        distractors = (own + steps) % frames
        duplicate = (codes[:, :, None] == codes[:, None]).all(-1).gather(2, distractors)
        penalty = _DIVERSITY_WEIGHT * unused + FEATURE_PENALTY * features.mean_square
        return _Guess(logits.diagonal(dim1=1, dim2=2)[..., None], logits.gather(2, distractors), duplicate, penalty)
