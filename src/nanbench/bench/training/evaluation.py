"""A trained model on held-out data: whether it learned, and its word errors."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

import torch

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.clip import SAMPLE_RATE, first_by_hash
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.loading import on_device
from nanbench.bench.models.system import System
from nanbench.bench.records import HeldOut, Score
from nanbench.bench.scoring.wer import WordErrors, unit_for
from nanbench.bench.seeds import seed_torch
from nanbench.bench.training.update import forward_context
from nanbench.files import atomic, write_text

_BATCH_SECONDS = 60


def _chosen(examples: Examples, limit: int | None) -> list[int]:
    return first_by_hash(examples.split.ids, examples.usable(), limit)


def _unit_frequency_nats(train: Examples, held_out: Examples, indices: list[int]) -> float:
    """Returns the loss per unit of a guess that hears nothing and knows only how common each unit is."""
    encode = train.tokeniser.encode
    counts = Counter(token for text in train.split.texts for token in encode(text))
    total = counts.total() + train.tokeniser.size - 1
    tokens = [token for index in indices for token in encode(held_out.split.texts[index])]
    return sum(math.log(total / (counts[token] + 1)) for token in tokens) / max(1, len(tokens))


class Evaluator:
    """This reads a model in its run's own precision."""

    def __init__(self, spec: RunSpec, model: System, device: torch.device) -> None:
        self.spec = spec
        self.model = model.eval()
        self.device = device

    @torch.no_grad()
    def held_out(self, train: Examples, validation: Examples) -> tuple[HeldOut, bool]:
        """Returns the held-out loss, and whether it is finite."""
        indices = _chosen(validation, self.spec.config.decoding.limit("validation"))
        seed_torch(self.device, "held out")
        total = 0.0
        count = 0.0
        for _, batch in validation.in_order(indices, _BATCH_SECONDS):
            with forward_context(self.spec, self.device):
                loss = self.model.held_out_loss(on_device(batch, self.device))
            total = total + float(loss.total)
            count = count + loss.count
        name, baseline = self.model.baseline or ("unit frequencies", _unit_frequency_nats(train, validation, indices))
        mean = total / count if count and math.isfinite(total) else None
        return HeldOut(loss=mean, baseline=name, baseline_loss=baseline), math.isfinite(total)

    @torch.no_grad()
    def held_out_pretraining(self, validation: Examples, crop: float | None) -> HeldOut | None:
        """Measures on the middle of each clip, as long as the stage's own crops.

        Returns None if there is no such loss.
        """
        seed_torch(self.device, "held out")
        total = 0.0
        count = 0.0
        baseline = 0.0
        indices = _chosen(validation, self.spec.config.decoding.limit("validation"))
        for batch in validation.middles(indices, _BATCH_SECONDS, crop):
            with forward_context(self.spec, self.device):
                found = self.model.held_out_pretraining(on_device(batch, self.device))
            if found is None:
                return None
            total = total + float(found[0].total)
            count = count + found[0].count
            baseline = baseline + found[1]
        mean = total / count if count and math.isfinite(total) else None
        count = max(count, 1)
        return HeldOut(
            loss=mean, baseline="a guess that hears nothing", baseline_loss=baseline / count, pretraining=True
        )

    @torch.no_grad()
    def scores(self, split: str, examples: Examples, babble: float | None, out: Path) -> list[Score]:
        """Returns the word errors for each way of reading the model. The transcripts are also written under `out`."""
        decoding = self.spec.config.decoding
        data = examples.split
        seed_torch(self.device, split)
        heard: dict[str, dict[int, str]] = defaultdict(dict)
        for indices, batch in examples.in_order(_chosen(examples, decoding.limit(split)), _BATCH_SECONDS, babble):
            with forward_context(self.spec, self.device):
                readings = self.model.transcribe(on_device(batch, self.device), decoding)
            for reading, transcripts in readings.items():
                heard[reading] |= dict(zip(indices, map(examples.tokeniser.decode, transcripts.tokens), strict=True))
                for index, sound in zip(indices, transcripts.sounds or [], strict=False):
                    _write_wav(out / "samples" / split / f"{quote(data.ids[index], safe='')}.wav", sound)

        condition = "clean" if babble is None else f"babble {babble:g} dB"
        subsets = sorted(set(data.subsets))
        unit = unit_for(data.texts)
        scores = []
        for reading, texts in heard.items():
            _write_transcripts(
                out / "transcripts" / f"{split}-reference.txt", {data.ids[i]: data.texts[i] for i in texts}
            )
            name = f"{split}-{condition}-{reading}.txt".replace(" ", "_")
            _write_transcripts(out / "transcripts" / name, {data.ids[index]: text for index, text in texts.items()})
            for subset in [None, *subsets] if len(subsets) > 1 else [None]:
                some = [index for index in texts if subset in (None, data.subsets[index])]
                errors = WordErrors.between(
                    (data.texts[index] for index in some), (texts[index] for index in some), unit
                )
                scores.append(
                    Score(
                        split=split,
                        subset=subset,
                        condition=condition,
                        reading=reading,
                        unit=unit,
                        wer=errors.wer,
                        tally=list(errors.tally),
                    )
                )
        return scores


def _write_transcripts(path: Path, texts: dict[str, str]) -> None:
    write_text(path, "".join(f"{quote(name)} {text}\n" for name, text in sorted(texts.items())))


def _write_wav(path: Path, sound: torch.Tensor) -> None:
    import soundfile

    with atomic(path) as partial:
        soundfile.write(partial, sound.cpu().numpy(), SAMPLE_RATE, "PCM_16", format="WAV")
