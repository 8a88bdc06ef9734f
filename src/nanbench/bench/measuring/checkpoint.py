"""A published checkpoint of any kind, as something that hears a clip and has a loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.models.published import ATTENTION, load_published
from nanbench.diagnosis.reruns import Rerun
from nanbench.errors import InputError
from nanbench.files import write_text
from nanbench.remedies.remedy import Remedy

MENDED_FILE = "nanbench-remedy.json"
_LOSS_SCALE = 16  # for losses that are sums over a clip
_MADE_UP_CLASSES = 32
_LONGEST_TRANSCRIPT = 200
_WHISPER_SECONDS = 30


class Checkpoint:
    """This gives a CTC model, Whisper and a bare encoder one interface."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.kind, self.model, self._extractor, self._tokenizer = load_published(name)
        self.model.to(device)
        if hasattr(self.model, "freeze_feature_encoder"):  # as in fine-tuning
            self.model.freeze_feature_encoder()

    @property
    def revision(self) -> str | None:
        """This is the hub's commit, which names the folder of a downloaded model."""
        from huggingface_hub import try_to_load_from_cache

        path = None if Path(self.name).exists() else try_to_load_from_cache(self.name, "config.json")
        return Path(path).parent.name if isinstance(path, str) else None

    @property
    def attentions(self) -> list[str]:
        return list(ATTENTION) if self.model._supports_sdpa else ["eager"]

    @contextmanager
    def changed(self, attention: str, remedy: Remedy | None) -> Iterator[None]:
        self.model.set_attn_implementation(ATTENTION[attention])
        undo = remedy.apply(self.model) if remedy else None
        try:
            yield
        finally:
            self.model.set_attn_implementation("eager")
            if undo:
                undo()

    def inputs(self, sound: np.ndarray) -> dict[str, Tensor]:
        """Returns the model's inputs for one clip, so that there is no padding. Make them outside any autocast."""
        if self.kind == "whisper" and len(sound) > _WHISPER_SECONDS * SAMPLE_RATE:
            options = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        else:
            options = {}
        made = self._extractor(sound / np.float32(32768), sampling_rate=SAMPLE_RATE, return_tensors="pt", **options)
        return dict(made.to(self.device))

    @torch.no_grad()
    def transcribe(self, inputs: dict[str, Tensor]) -> str | None:
        """Reads greedily. A bare encoder says nothing. Returns None if an output is not finite."""
        if self.kind == "whisper":
            return self._generate(inputs)
        # In numpy, so that a meter does not take the check for the model's own work.
        output = self.model(**inputs)[0][0].float().cpu().numpy()
        if not np.isfinite(output).all():
            return None
        if self.kind == "ctc":
            return str(self._tokenizer.decode(output.argmax(-1).tolist()))
        return ""

    def _generate(self, inputs: dict[str, Tensor]) -> str | None:
        finite = []

        def check(module: Any, given: Any, logits: Tensor) -> None:
            finite.append(np.isfinite(logits.float().cpu().numpy()).all())

        is_long = "attention_mask" in inputs and inputs["input_features"].shape[-1] > 100 * _WHISPER_SECONDS
        with self.model.get_output_embeddings().register_forward_hook(check):
            tokens = self.model.generate(
                **inputs, max_new_tokens=_LONGEST_TRANSCRIPT, num_beams=1, return_timestamps=is_long
            )
        if not all(finite):
            return None
        return str(self._tokenizer.decode(tokens[0], skip_special_tokens=True))

    def step(self, sound: np.ndarray, text: str, precision: str) -> Rerun:
        """Returns a step with its summed loss on one clip, without dropout."""
        batch = self.inputs(sound), torch.tensor([self._labels(text)], dtype=torch.long, device=self.device)
        return Rerun(self.model, self._loss, batch, precision, _LOSS_SCALE, whole_model=False)

    def _labels(self, text: str) -> list[int]:
        if self.kind == "encoder":
            return []
        if self.kind == "whisper":
            return list(self._tokenizer(text).input_ids[1:])  # the model puts the first back itself
        is_upper = "e" not in self._tokenizer.get_vocab()
        return list(self._tokenizer(text.upper() if is_upper else text, add_special_tokens=False).input_ids)

    def _loss(self, model: Any, batch: tuple[dict[str, Tensor], Tensor]) -> Tensor:
        inputs, labels = batch
        if self.kind == "whisper":
            return model(**inputs, labels=labels, use_cache=False).loss * labels.numel()
        output = model(**inputs)[0][0].float()
        if self.kind == "ctc":
            sizes = torch.tensor([[len(output)], [labels.numel()]])
            blank = model.config.pad_token_id
            return F.ctc_loss(
                output.log_softmax(-1)[:, None], labels, sizes[0], sizes[1], blank, "sum", zero_infinity=True
            )
        # A bare encoder has no objective, so a fixed random head gives its frames made-up classes.
        dice = torch.Generator().manual_seed(0)
        head = torch.randn(output.shape[-1], _MADE_UP_CLASSES, generator=dice) / output.shape[-1] ** 0.5
        classes = torch.randint(_MADE_UP_CLASSES, (len(output),), generator=dice)
        return F.cross_entropy(output @ head.to(self.device), classes.to(self.device), reduction="sum")

    def save_mended(self, remedy: Remedy | None, folder: Path) -> None:
        if remedy is None:
            raise InputError(f"{self.name}: its output depends on every bias, so there is nothing to mend or save.")
        write_text(folder / MENDED_FILE, f"{remedy.to_json()}\n")
        with self.changed("eager", remedy):
            for part in filter(None, (self.model, self._extractor, self._tokenizer)):
                part.save_pretrained(folder)
