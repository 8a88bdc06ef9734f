"""Making a recipe's targets: subword units, k-means codes and aligned letters."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nanbench.bench.config.run_spec import RunSpec, digest
from nanbench.bench.config.schema import Gpu
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data import frame_labels
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.pieces import Pieces, flattened
from nanbench.bench.data.targets import JUDGE_FILE, TARGETS_FILE, load_targets
from nanbench.bench.data.units import Characters, Subwords, Tokeniser, train_subwords
from nanbench.bench.models.building import build_model, load_model, system_class
from nanbench.bench.models.system import Task
from nanbench.bench.records import RECORD_FILE, Record, Teacher
from nanbench.bench.runtime.devices import find_device, set_gpu_arithmetic
from nanbench.bench.training.folder import MODEL_FILE, claim_folder
from nanbench.bench.training.run import train_and_score
from nanbench.errors import InputError
from nanbench.files import atomic
from nanbench.tensor_files import load, save


def ensure_targets(spec: RunSpec, corpus: Corpus, folder: Path, teacher_run: Path | None = None) -> Path:
    """Makes them unless the recipe needs none, or the right ones are there."""
    if spec.targets_key:
        saved = load(folder / TARGETS_FILE) if (folder / TARGETS_FILE).exists() else {}
        wanted = {"key": spec.targets_key, "data": corpus.summary["fingerprint"]}
        wanted |= {"teacher": _about_teacher(teacher_run, corpus)} if teacher_run and spec.teacher else {}
        if any(saved.get(name) != value for name, value in wanted.items()):
            _make_targets(spec, corpus, folder, teacher_run)
    return folder


def _make_targets(spec: RunSpec, corpus: Corpus, out: Path, teacher_run: Path | None = None) -> None:
    config = spec.config
    contents: dict[str, Any] = {"key": spec.targets_key, "data": corpus.summary["fingerprint"], "subwords": None}
    contents |= {"labels": {}, "label_kinds": 0, "label_hop": 1, "has_judge": False, "teacher": None}
    tokeniser: Tokeniser = Characters(corpus.train.texts)
    if config.units.kind != "characters":
        subwords = train_subwords(corpus.train.texts, config.units)
        contents["subwords"] = torch.tensor(list(subwords), dtype=torch.uint8)
        tokeniser = Subwords(subwords, config.units.size)

    pieces = Pieces(out / "pieces", digest([spec.targets_key, corpus.summary["fingerprint"], str(teacher_run)]))
    if config.labels:
        teacher = None
        if spec.teacher:
            teacher_run = teacher_run or _train_teacher(spec.teacher, corpus, out / "teacher")
            contents["teacher"] = _about_teacher(teacher_run, corpus)
            set_gpu_arithmetic(Gpu(), device := find_device())
            teacher = load_model(teacher_run / MODEL_FILE).to(device)
        examples = {split: Examples(getattr(corpus, split), tokeniser, corpus.train) for split in SPLITS}
        if config.labels.kind == "alignment":
            assert teacher and teacher_run and spec.teacher
            if spec.teacher.config.units != config.units:
                raise InputError(
                    f'recipe {spec.recipe}: its "units" must be those of its judge, {spec.teacher.recipe}.'
                )
            labels = frame_labels.aligned_units(examples, teacher, pieces)
            with atomic(out / JUDGE_FILE) as partial:
                shutil.copyfile(teacher_run / MODEL_FILE, partial)
            contents["has_judge"] = True
        else:
            labels = frame_labels.cluster_codes(examples, config.labels, teacher, pieces)
        contents |= {"label_kinds": labels.kinds, "label_hop": labels.hop}
        contents["labels"] = {split: flattened(rows) for split, rows in labels.by_split.items()}
        train = replace(examples["train"], labels=labels.by_split["train"], label_hop=labels.hop)
        part = system_class(spec.recipe, config.system).measured_part
        if part and train.usable():
            model = build_model(spec, Task(tokeniser.size, labels.kinds))
            model.measure_data(train.for_statistics())
            contents["measured"] = {config.system: model.get_submodule(part).state_dict()}
    save(contents, out / TARGETS_FILE)
    pieces.remove()


def _train_teacher(teacher: RunSpec, corpus: Corpus, out: Path) -> Path:
    if not claim_folder(teacher, corpus, out):
        train_and_score(teacher, load_targets(teacher, corpus, ensure_targets(teacher, corpus, out / "targets")), out)
    return out


def _about_teacher(run: Path, corpus: Corpus) -> dict[str, Any]:
    record = Record.read(run / RECORD_FILE)
    if record.ended_in_nan or record.data.fingerprint != corpus.summary["fingerprint"]:
        raise InputError(f"{run}: this run cannot teach, as it diverged or was trained on other data.")
    return record.model_dump(include=set(Teacher.model_fields))
