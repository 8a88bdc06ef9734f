"""What recognisers with an attention decoder do alike, with or without a CTC head."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from nanbench.bench.config.schema import Decoding
from nanbench.bench.models.ctc import CtcSystem, ctc_readings, log_probabilities
from nanbench.bench.models.system import Batch, Loss, Transcripts
from nanbench.precision.policy import at_least_fp32

_IGNORED = -100


def teacher_forcing(tokens: Tensor, counts: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """Returns the decoder's inputs, and the symbols that it should give. `end` also starts each sentence."""
    places = torch.arange(tokens.shape[1] + 1, device=tokens.device)
    expected = F.pad(tokens, (0, 1)).masked_fill(places == counts[:, None], end)
    return F.pad(tokens, (1, 0), value=end), expected.masked_fill(places > counts[:, None], _IGNORED)


def summed_cross_entropy(logits: Tensor, expected: Tensor, smoothing: float = 0) -> Tensor:
    flat = at_least_fp32(logits).flatten(0, -2)
    return F.cross_entropy(flat, expected.flatten(), ignore_index=_IGNORED, reduction="sum", label_smoothing=smoothing)


class HybridSystem(CtcSystem):
    """This is a recogniser whose subclass gives an encoder, a decoder and a CTC head."""

    end: int  # the decoder's last symbol, one past the units
    has_ctc = True
    has_decoder = True

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns (batch, frames, width) and each length."""
        raise NotImplementedError

    def ctc_logits(self, memory: Tensor) -> Tensor:
        raise NotImplementedError

    def decoder_logits(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> Tensor:
        """Turns (batch, symbols so far) to (batch, symbols so far, end + 1)."""
        raise NotImplementedError

    def ctc_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        memory, lengths = self.encode(batch)
        return log_probabilities(self.ctc_logits(memory)), lengths

    def decoder_nats(self, batch: Batch, memory: Tensor, lengths: Tensor, smoothing: float = 0) -> Tensor:
        inputs, expected = teacher_forcing(batch["tokens"], batch["token_counts"], self.end)
        return summed_cross_entropy(self.decoder_logits(inputs, memory, lengths), expected, smoothing)

    def held_out_loss(self, batch: Batch) -> Loss:
        # CTC where there is one: a decoder can beat the baseline as a language model, without listening.
        if self.has_ctc:
            return super().held_out_loss(batch)
        return Loss(self.decoder_nats(batch, *self.encode(batch)), int(batch["token_counts"].sum()))

    def transcribe(self, batch: Batch, decoding: Decoding) -> dict[str, Transcripts]:
        if not self.has_decoder:
            return super().transcribe(batch, decoding)
        if self.has_ctc and not find_spec("espnet2"):  # as in an export; the record names each reading
            return ctc_readings(*self.ctc_log_probs(batch), beam=1)
        from nanbench.bench.scoring.joint_search import joint_search  # importing ESPnet takes seconds

        memory, lengths = self.encode(batch)
        ctc = log_probabilities(self.ctc_logits(memory)) if self.has_ctc else None

        def next_symbol(prefixes: Tensor, repeated: Tensor, frames: Tensor) -> Tensor:
            return log_probabilities(self.decoder_logits(prefixes, repeated.to(memory.dtype), frames)[:, -1])

        def search(ctc: Tensor | None, beam: int) -> Transcripts:
            wide = at_least_fp32(memory)  # the search keeps its scores in the dtype of what it is given
            return Transcripts(
                joint_search(next_symbol, wide, lengths, ctc, end=self.end, beam=beam, ctc_weight=decoding.ctc_weight)
            )

        if ctc is None:
            return {"beam": search(None, decoding.beam)}
        readings = {"joint": search(ctc, decoding.beam)} | ctc_readings(ctc, lengths, beam=1)
        return readings | ({"decoder": search(None, 1)} if decoding.decoder_alone else {})
