"""ESPnet's beam search over an attention decoder, with CTC prefix scores beside it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from espnet2.legacy.nets.batch_beam_search import BatchBeamSearch
from espnet2.legacy.nets.scorer_interface import BatchScorerInterface
from espnet2.legacy.nets.scorers.ctc import CTCPrefixScorer
from torch import Tensor

# From prefixes, the encoder's output and its lengths, to the log-probabilities of the next symbol.
NextSymbol = Callable[[Tensor, Tensor, Tensor], Tensor]
_IMPOSSIBLE = -1e10


class _DecoderScorer(BatchScorerInterface):
    """This hands our decoder to ESPnet's search."""

    def __init__(self, next_symbol: NextSymbol) -> None:
        self._next_symbol = next_symbol

    def batch_score(
        self, ys: Tensor, states: list[Any], xs: Tensor, xs_mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        lengths = torch.full((len(xs),), xs.shape[1], device=xs.device) if xs_mask is None else xs_mask.sum((1, 2))
        return self._next_symbol(ys, xs, lengths), [None] * len(ys)


def joint_search(
    next_symbol: NextSymbol,
    memory: Tensor,
    lengths: Tensor,
    ctc: Tensor | None,
    *,
    end: int,
    beam: int,
    ctc_weight: float,
) -> list[list[int]]:
    """ctc: (batch, frames, units) log-probabilities. The symbol `end` comes last, and also starts each sentence."""
    scorers: dict[str, Any] = {"decoder": _DecoderScorer(next_symbol)}
    weights = {"decoder": 1.0}
    if ctc is not None:
        padded = F.pad(ctc, (0, end + 1 - ctc.shape[-1]), value=_IMPOSSIBLE)
        scorers["ctc"] = CTCPrefixScorer(SimpleNamespace(log_softmax=lambda _: padded), end)
        weights = {"decoder": 1 - ctc_weight, "ctc": ctc_weight}
    pruned_by = "full" if weights["decoder"] else None
    search = BatchBeamSearch(scorers, weights, min(beam, end), end + 1, end, end, pre_beam_score_key=pruned_by)
    ranked = search(memory, x_lengths=lengths)
    sentences: list[list[int]] = [best[0].yseq.tolist() if best else [] for best in ranked]
    return [[token for token in sentence if token != end] for sentence in sentences]
