"""A run's model with a few batches, for measuring an update without training anything."""

from dataclasses import dataclass

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Batches
from nanbench.bench.corpora.clip import SAMPLE_RATE
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples, TrainingBatches
from nanbench.bench.data.made_up import MADE_UP_TASK, noise_batch
from nanbench.bench.data.units import Characters
from nanbench.bench.models.building import build_model
from nanbench.bench.models.system import Batch, System, Task
from nanbench.errors import InputError

_BATCHES = 2
CLIP_SAMPLES = 127_648  # 8 s, a length at which AVEC as reported stays finite and so can be timed
_SAMPLES_FOR_A_TOKEN = 3191


@dataclass(frozen=True)
class Sample:
    """This is an untrained model, with the batches on which it is measured."""

    spec: RunSpec
    model: System  # in fp32 on the CPU, to be copied
    batches: list[Batch]


def untrained_model(spec: RunSpec, units: Characters | None = None) -> System:
    """Builds it for random frame labels, and for letters in a vocabulary of the recipe's own size."""
    letters = (units or Characters([])).size
    wanted = spec.config.units
    vocabulary = letters if wanted.kind == "characters" else max(letters, wanted.size)
    return build_model(spec, Task(vocabulary, MADE_UP_TASK.labels))


def made_up_batch(settings: Batches, clip_samples: int, seed: int) -> Batch:
    """Returns as many clips of noise as the batch holds."""
    length = min(clip_samples, int(min(filter(None, (settings.crop, settings.seconds))) * SAMPLE_RATE))
    lengths = [length] * max(1, int(settings.seconds * SAMPLE_RATE / length))
    return noise_batch(*lengths, tokens=max(1, length // _SAMPLES_FOR_A_TOKEN), seed=seed)


def sample_of(spec: RunSpec, corpus: Corpus | None) -> Sample:
    """Its batches are those of the first stage."""
    settings = (spec.config.pretraining or spec.config).batches
    units = Characters(corpus.train.texts if corpus else [])
    model = untrained_model(spec, units)
    if corpus is None:
        return Sample(spec, model, [made_up_batch(settings, CLIP_SAMPLES, seed) for seed in range(_BATCHES)])
    if model.needs_video and not corpus.summary["video"]:
        raise InputError(
            f"{corpus.folder}: has no video, which {spec.recipe} needs. Leave --data out for made-up batches."
        )
    source = TrainingBatches(Examples(corpus.train, units, corpus.train, model.needs_video), settings, 0)
    batches = [source.batch(number, 1) for number in range(_BATCHES)]
    labels = [noise_batch(*batch["samples"].tolist(), tokens=1, seed=0)["labels"] for batch in batches]
    return Sample(spec, model, [batch | {"labels": some} for batch, some in zip(batches, labels, strict=True)])
