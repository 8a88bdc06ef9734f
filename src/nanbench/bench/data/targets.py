"""What a recipe needs beyond the prepared corpus: subword units, frame labels and a judge."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.pieces import unflattened
from nanbench.bench.data.units import Characters, Subwords, Tokeniser
from nanbench.bench.models.building import load_model
from nanbench.bench.models.system import Task
from nanbench.bench.records import Teacher
from nanbench.errors import InputError
from nanbench.tensor_files import load

TARGETS_FILE = "targets.pt"
JUDGE_FILE = "judge.pt"


@dataclass(frozen=True)
class Targets:
    """This is a corpus, with all that one recipe has derived from it."""

    corpus: Corpus
    tokeniser: Tokeniser
    task: Task
    labels: dict[str, list[np.ndarray]] = field(default_factory=dict)
    label_hop: int = 1
    teacher: Teacher | None = None  # which run made the labels, for the record
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)  # by system, the state of its `measured_part`

    def examples(self, split: str, *, video: bool) -> Examples:
        data = getattr(self.corpus, split)
        return Examples(data, self.tokeniser, self.corpus.train, video, self.labels.get(split), self.label_hop)


def load_targets(spec: RunSpec, corpus: Corpus, folder: Path) -> Targets:
    characters = Characters(corpus.train.texts)
    tokeniser: Tokeniser = characters
    if spec.targets_key is None:
        return Targets(corpus, tokeniser, Task(tokeniser.size, alphabet=characters.alphabet))
    saved = load(folder / TARGETS_FILE)
    if (saved["key"], saved["data"]) != (spec.targets_key, corpus.summary["fingerprint"]):
        raise InputError(f"{folder}: made for another recipe or corpus. Make it again with `nanbench targets`.")
    if saved["subwords"] is not None:
        tokeniser = Subwords(saved["subwords"].numpy().tobytes(), spec.config.units.size)
    labels = {split: unflattened(*stored) for split, stored in saved["labels"].items()}
    judge = load_model(folder / JUDGE_FILE) if saved["has_judge"] else None
    task = Task(tokeniser.size, saved["label_kinds"], judge)
    return Targets(
        corpus,
        tokeniser,
        task,
        labels,
        saved["label_hop"],
        saved["teacher"] and Teacher(**saved["teacher"]),
        saved.get("measured", {}),
    )
