"""A published CTC checkpoint that reads the waveform, such as wav2vec 2.0, to be fine-tuned."""

import sys
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from nanbench.bench.config.systems import FinetuneSettings
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.models.ctc import CtcSystem, ctc_nats, log_probabilities
from nanbench.bench.models.published import load_published
from nanbench.bench.models.system import Batch, Loss, Step, Task
from nanbench.bench.models.wide_linear import use_faster_linear_layers
from nanbench.diagnosis.invariances import idle_biases
from nanbench.diagnosis.reruns import Rerun
from nanbench.errors import InputError
from nanbench.precision.policy import in_fp32

_UNHEARD = -10.0  # the first logit of a letter that the checkpoint lacks


def _register_fp32_scores() -> None:
    import transformers as hub
    from transformers.masking_utils import eager_mask

    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return in_fp32(sys.modules[type(module).__module__].eager_attention_forward, module, *args, **kwargs)

    hub.AttentionInterface.register("fp32_scores", attend)
    hub.AttentionMaskInterface.register("fp32_scores", eager_mask)


@torch.no_grad()
def _head_for(task: Task, published: nn.Linear, tokenizer: Any) -> nn.Linear:
    """Returns a head with the published rows for the blank and for each shared letter, so that it can read at once."""
    head = nn.Linear(published.in_features, task.vocabulary)
    known = tokenizer.get_vocab()
    if not task.alphabet:
        return head
    head.bias.fill_(_UNHEARD)
    names = [
        tokenizer.pad_token,
        *(tokenizer.word_delimiter_token if letter == " " else letter for letter in task.alphabet),
    ]
    for unit, name in enumerate(names):
        row = known.get(name, known.get(name.upper()))
        if row is not None:
            head.weight[unit] = published.weight[row]
            head.bias[unit] = published.bias[row]
    return head


class _FreshHead(nn.Linear):
    """Adam's steps do not depend on a gradient's size, so a gain on the output multiplies this layer's rate."""

    def __init__(self, width: int, vocabulary: int, gain: float) -> None:
        super().__init__(width, vocabulary)
        self.gain = gain
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.gain


class Model(CtcSystem):
    """This is the published encoder, under a head for the corpus's own units."""

    Config = FinetuneSettings

    def __init__(self, config: FinetuneSettings, task: Task) -> None:
        super().__init__(config, task)
        _register_fp32_scores()
        # Its masks are drawn by NumPy, so a resumed run would differ.
        kind, self.published, extractor, tokenizer = load_published(
            config.checkpoint, config.attention, apply_spec_augment=False
        )
        if kind != "ctc" or self.published.main_input_name != "input_values":
            raise InputError(f"{config.checkpoint}: only a CTC model that reads the waveform can be fine-tuned here.")
        self.regularised = config.dropout
        self.normalises = extractor.do_normalize
        self.masks = extractor.return_attention_mask
        self.published.lm_head = head = _head_for(task, self.published.lm_head, tokenizer)
        self.published.freeze_feature_encoder()
        if not config.key_bias:
            self._drop_idle_biases(config.checkpoint)
        if config.fresh_head:  # only now, as the output of a head of zeros depends on no bias at all
            self.published.lm_head = _FreshHead(head.in_features, task.vocabulary, config.fresh_head)
        if config.faster_kernels:
            use_faster_linear_layers(self.published)

    def _drop_idle_biases(self, name: str) -> None:
        noise = torch.randn(1, SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
        probe = Rerun(self.published, lambda model, x: model(x).logits.logsumexp(-1).sum(), noise, "fp32", 1, False)
        remedy = idle_biases(probe)
        if remedy is None:
            raise InputError(f"{name}: its output depends on every bias, so none can be dropped. Use another variant.")
        remedy.apply(self.published)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.published.train(mode and self.regularised)
        return self

    def ctc_log_probs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        sound = batch["sound"]
        samples = batch["samples"][:, None]
        inside = torch.arange(sound.shape[1], device=sound.device) < samples
        if self.normalises:
            sound = (sound - sound.sum(1, keepdim=True) / samples) * inside
            sound = sound / (sound.square().sum(1, keepdim=True) / samples + 1e-7).sqrt()
        logits = self.published(sound.to(self.dtype), attention_mask=inside.long() if self.masks else None).logits
        return log_probabilities(logits), self.published._get_feat_extract_output_lengths(batch["samples"])

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        # The mean, as the Trainer takes it: a sum would start the loss scale in overflow.
        yield Loss((ctc_nats(*self.ctc_log_probs(batch), batch) / batch["token_counts"].clamp(min=1)).mean())
