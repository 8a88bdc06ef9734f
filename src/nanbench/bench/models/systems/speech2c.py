"""Speech2C (Ao et al., 2022): HuBERT's masked prediction, and a decoder that reconstructs the codes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.systems import (
    Speech2cSettings,
)
from nanbench.bench.models.ctc import ctc_nats, log_probabilities
from nanbench.bench.models.hybrid import HybridSystem, summed_cross_entropy, teacher_forcing
from nanbench.bench.models.masked_speech import (
    FEATURE_PENALTY,
    Features,
    MaskedFrontEnd,
    contrastive_nats,
    cosine_logits,
)
from nanbench.bench.models.positions import OffsetTable
from nanbench.bench.models.system import Batch, Loss, Step, Task
from nanbench.bench.models.transformer import Decoder, Encoder, Symbols
from nanbench.errors import InputError

_SPECIAL_SYMBOLS = 4  # fairseq's dictionary has them beside the codes; we use the last, to start and end
_SMOOTHING = 0.1


def without_repeats(codes: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row with consecutive repeats merged, padded again, and its new length."""
    rows = [row[:length].unique_consecutive() for row, length in zip(codes, lengths, strict=True)]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), lengths.new_tensor([len(row) for row in rows])


class Model(HybridSystem):
    """This pre-trains an encoder and a decoder on codes, and then teaches both to recognise."""

    Config = Speech2cSettings

    def __init__(self, config: Speech2cSettings, task: Task) -> None:
        super().__init__(config, task)
        self.config = config
        self.end = task.vocabulary
        depth = config.width // config.heads
        symbols = task.labels + _SPECIAL_SYMBOLS
        self.front_end = MaskedFrontEnd(config.front_end, config.masks, config.width, config.dropout)
        self.encoder = Encoder(config, config.encoder_layers, OffsetTable(config.encoder_reach, depth))
        self.decoder = Decoder(config, config.decoder_layers, OffsetTable(config.decoder_reach, depth))
        self.predict = nn.Linear(config.width, config.final_width)
        self.code_vectors = nn.Parameter(torch.rand(symbols, config.final_width))
        self.codes = Symbols(symbols, config.width, tied=False)
        self.head = nn.Linear(config.width, task.vocabulary)
        self.letters = Symbols(self.end + 1, config.width, tied=False)

    def encode(self, batch: Batch, depth: int | None = None) -> tuple[Tensor, Tensor]:
        features = self.front_end(batch, pretraining=False)
        return self.encoder(self.front_end.encoder_input(features), features.lengths, depth), features.lengths

    def layer_output(self, batch: Batch, layer: int) -> Tensor:
        if layer > len(self.encoder.layers):
            raise InputError(f'"labels.layer" is {layer}, but the teacher has {len(self.encoder.layers)} layers.')
        return self.encode(batch, layer)[0]

    def ctc_logits(self, memory: Tensor) -> Tensor:
        return self.head(memory)

    def decoder_logits(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> Tensor:
        return self.decoder(self.letters, inputs, memory, lengths)

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        yield self._pretraining_loss(batch) if step.pretraining else self._finetuning_loss(batch, step.progress)

    def _finetuning_loss(self, batch: Batch, progress: float) -> Loss:
        with torch.set_grad_enabled(progress >= self.config.frozen_encoder):
            memory, lengths = self.encode(batch)
        ctc = ctc_nats(log_probabilities(self.head(memory)), lengths, batch).sum()
        return Loss((ctc + self.decoder_nats(batch, memory, lengths, _SMOOTHING)) / 2, len(memory))

    def held_out_pretraining(self, batch: Batch) -> tuple[Loss, float]:
        # The encoder's loss alone: the decoder can learn the codes' order without listening.
        *_, truth, nats = self._masked_prediction(batch)
        counts = truth.bincount().double()
        return Loss(nats, len(truth)), -float(torch.xlogy(counts, counts / len(truth)).sum())

    def _masked_prediction(self, batch: Batch) -> tuple[Features, Tensor, Tensor, Tensor]:
        """Returns the features, the encoder's output, the masked frames' codes, and the nats of predicting those."""
        if "labels" not in batch:
            raise InputError('Pre-training Speech2C needs codes: set "labels".')
        features = self.front_end(batch, pretraining=True)
        masked = self.front_end.pretraining_mask(features)
        memory = self.encoder(self.front_end.encoder_input(features, masked), features.lengths)
        logits = cosine_logits(self.predict(memory[masked]), self.code_vectors)
        truth = batch["labels"][:, : masked.shape[1]][masked]
        duplicate = F.one_hot(truth, len(self.code_vectors)).bool()
        nats = contrastive_nats(logits.gather(1, truth[:, None]), logits, duplicate, self.config.masks.duplicate_logit)
        return features, memory, truth, nats

    def _pretraining_loss(self, batch: Batch) -> Loss:
        features, memory, truth, encoder_nats = self._masked_prediction(batch)
        codes = batch["labels"][:, : memory.shape[1]]
        symbols = len(self.code_vectors)
        merged, counts = without_repeats(codes, features.lengths)
        inputs, expected = teacher_forcing(merged, counts, symbols - 1)
        decoder_nats = summed_cross_entropy(self.decoder(self.codes, inputs, memory, features.lengths), expected)
        count = len(truth)
        return Loss(
            encoder_nats + count * (decoder_nats / (counts + 1).sum() + FEATURE_PENALTY * features.mean_square), count
        )
