"""Making a recipe's targets: subword units, k-means codes and aligned letters."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanbench.bench.config.cell import Cell
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data import frame_labels
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.targets import JUDGE_FILE, TARGETS_FILE, load_targets
from nanbench.bench.data.units import Characters, Subwords, Tokeniser, train_subwords
from nanbench.bench.models.building import build_model, load_model, system_class
from nanbench.bench.models.system import Task
from nanbench.bench.training.run import MODEL_FILE, run_cell
from nanbench.errors import InputError
from nanbench.files import atomic, read_json
from nanbench.watching.tensor_files import load, save


def ensure_targets(cell: Cell, corpus: Corpus, folder: Path) -> Path:
    """Makes them unless the recipe needs none, or the right ones are there."""
    if cell.targets_key:
        saved = load(folder / TARGETS_FILE) if (folder / TARGETS_FILE).exists() else {}
        if (saved.get("key"), saved.get("data")) != (cell.targets_key, corpus.summary["fingerprint"]):
            make_targets(cell, corpus, folder)
    return folder


def make_targets(cell: Cell, corpus: Corpus, out: Path, teacher_run: Path | None = None) -> None:
    config = cell.config
    contents: dict[str, Any] = {"key": cell.targets_key, "data": corpus.summary["fingerprint"], "subwords": None}
    contents |= {"labels": {}, "label_kinds": 0, "label_hop": 1, "has_judge": False, "teacher": None}
    tokeniser: Tokeniser = Characters(corpus.train.texts)
    if config.units.kind != "characters":
        pieces = train_subwords(corpus.train.texts, config.units)
        contents["subwords"] = torch.tensor(list(pieces), dtype=torch.uint8)
        tokeniser = Subwords(pieces, config.units.size)

    if config.labels:
        teacher = None
        if cell.teacher:
            teacher_run = teacher_run or _train_teacher(cell.teacher, corpus, out / "teacher")
            contents["teacher"] = _about_teacher(teacher_run, corpus)
            teacher = load_model(teacher_run / MODEL_FILE)
        examples = {split: Examples(getattr(corpus, split), tokeniser, corpus.train) for split in SPLITS}
        if config.labels.kind == "alignment":
            assert teacher and teacher_run and cell.teacher
            if cell.teacher.config.units != config.units:
                raise InputError(
                    f'recipe {cell.recipe}: its "units" must be those of its judge, {cell.teacher.recipe}.'
                )
            labels = frame_labels.aligned_units(examples, teacher)
            with atomic(out / JUDGE_FILE) as partial:
                shutil.copyfile(teacher_run / MODEL_FILE, partial)
            contents["has_judge"] = True
        else:
            labels = frame_labels.cluster_codes(examples, config.labels, teacher)
        contents |= {"label_kinds": labels.kinds, "label_hop": labels.hop}
        contents["labels"] = {split: _flattened(rows) for split, rows in labels.by_split.items()}
        train = replace(examples["train"], labels=labels.by_split["train"], label_hop=labels.hop)
        if (part := system_class(cell.recipe, config.system).measured_part) and train.usable():
            model = build_model(cell, Task(tokeniser.size, labels.kinds))
            model.measure_data(train.for_statistics())
            contents["measured"] = {config.system: model.get_submodule(part).state_dict()}
    save(contents, out / TARGETS_FILE)


def _flattened(rows: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    flat = np.concatenate([np.zeros(0, np.int16), *rows]).astype(np.int16)
    return torch.from_numpy(flat), torch.tensor([len(row) for row in rows], dtype=torch.int64)


def _train_teacher(teacher: Cell, corpus: Corpus, out: Path) -> Path:
    done = read_json(out / "record.json") if (out / "record.json").exists() else None
    if not done or (done["key"], done["data"]["fingerprint"]) != (teacher.key, corpus.summary["fingerprint"]):
        run_cell(teacher, load_targets(teacher, corpus, ensure_targets(teacher, corpus, out / "targets")), out)
    return out


def _about_teacher(run: Path, corpus: Corpus) -> dict[str, Any]:
    record = read_json(run / "record.json")
    if (
        record.get("outcome") == "diverged"
        or record.get("data", {}).get("fingerprint") != corpus.summary["fingerprint"]
    ):
        raise InputError(f"{run}: this run cannot teach, as it diverged or was trained on other data.")
    return {name: record[name] for name in ("recipe", "variant", "key", "updates", "wer", "training_seconds")}
