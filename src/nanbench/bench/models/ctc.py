"""The CTC loss, and what every CTC recogniser does alike."""

import torch.nn.functional as F
from torch import Tensor

from nanbench.bench.config.schema import Decoding
from nanbench.bench.models.system import Batch, Loss, System, Transcripts
from nanbench.bench.scoring.ctc_search import beam_search, greedy_search
from nanbench.precision.policy import at_least_fp32


def log_probabilities(logits: Tensor) -> Tensor:
    return at_least_fp32(logits).log_softmax(-1)


def ctc_nats(log_probs: Tensor, lengths: Tensor, batch: Batch, *, zero_infinity: bool = True) -> Tensor:
    """Returns each utterance's loss. An utterance with too few frames counts as zero; a NaN stays a NaN."""
    by_time = log_probs.transpose(0, 1)
    return F.ctc_loss(by_time, batch["tokens"], lengths, batch["token_counts"], 0, "none", zero_infinity)


def ctc_readings(log_probs: Tensor, lengths: Tensor, beam: int) -> dict[str, Transcripts]:
    clips = [clip[:length].cpu().numpy() for clip, length in zip(log_probs, lengths, strict=True)]
    searched = {"beam": Transcripts([beam_search(clip, beam) for clip in clips])} if beam > 1 else {}
    return searched | {"greedy": Transcripts([greedy_search(clip) for clip in clips])}


class CtcSystem(System):
    """This is a recogniser that needs only `losses` and `ctc_log_probs` from its subclass."""

    def held_out_loss(self, batch: Batch) -> Loss:
        nats = ctc_nats(*self.ctc_log_probs(batch), batch, zero_infinity=False)
        feasible = ~nats.isposinf()
        return Loss(nats[feasible].sum(), int(batch["token_counts"][feasible].sum()))

    def transcribe(self, batch: Batch, decoding: Decoding) -> dict[str, Transcripts]:
        return ctc_readings(*self.ctc_log_probs(batch), decoding.beam)
