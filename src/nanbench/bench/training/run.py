"""One cell from start to record."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch

from nanbench.bench import records
from nanbench.bench.config.cell import Cell, digest
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.targets import Targets
from nanbench.bench.models.building import build_model, place_model, save_model
from nanbench.bench.models.system import System
from nanbench.bench.runtime import devices, machine
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.training.evaluation import Evaluator
from nanbench.bench.training.history import History
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.post_mortem import post_mortem
from nanbench.diagnosis.findings import INCIDENT_FILE
from nanbench.errors import InputError

MODEL_FILE = "model.pt"


def require_trainable(corpus: Corpus) -> None:
    for split in SPLITS[:2]:
        if not len(getattr(corpus, split)):
            raise InputError(f"{corpus.folder}: has no {split} utterances, so nothing can be trained on it.")


def make_trainer(cell: Cell, targets: Targets, device: torch.device, ranks: Ranks = ALONE) -> Trainer:
    corpus, model = targets.corpus, build_model(cell, targets.task)
    if model.needs_video and not corpus.summary["video"]:
        raise InputError(f"{corpus.folder}: has no video, which {cell.recipe} needs. Use grid, lrs or synthetic.")
    examples = targets.examples("train", video=model.needs_video)
    if model.measured_part and (measured := targets.measured.get(cell.config.system)):
        model.get_submodule(model.measured_part).load_state_dict(measured)
    else:
        model.measure_data(examples.for_statistics())
    return Trainer(cell, place_model(cell, model, device), examples, device, ranks)


def run_cell(
    cell: Cell, targets: Targets, out: Path, checkpoint_seconds: float = 30, ranks: Ranks = ALONE
) -> dict[str, Any] | None:
    """Trains, scores and writes out/record.json, last of all. Every rank but the first only trains."""
    corpus, device, commit = targets.corpus, devices.find_device(), machine.commit()
    machine.keep_freed_memory()
    gpu = devices.set_gpu_arithmetic(cell.config.gpu, device)
    with devices.enough_memory(
        'The model itself does not fit: choose a smaller --size, or lower its "model" settings.'
    ):
        trainer = make_trainer(cell, targets, device, ranks)
    checkpoint = out / f"checkpoint-{digest([cell.key, corpus.summary['fingerprint']])}.pt"
    other_work = machine.OtherWork()
    with ranks.together(device), devices.enough_memory(lambda: _smaller_batches(trainer.batch_key)):
        divergence = trainer.train(checkpoint, checkpoint_seconds)
        other_cores = other_work.cores(own=ranks.local_seconds(other_work.own_seconds()))
    if not ranks.leads:
        return None

    model = trainer.model
    examples = {split: targets.examples(split, video=model.needs_video) for split in SPLITS}
    if divergence:
        ending: dict[str, Any] = {"outcome": "diverged", "reason": divergence}
    else:
        with devices.enough_memory('Scoring does not fit: lower "decoding.beam".'):
            ending = _evaluate(cell, model, examples, device, out)
        save_model(cell, targets.task, model, out / MODEL_FILE)
    peak_memory = machine.peak_memory_mb(device)
    if (out / "incident" / INCIDENT_FILE).exists():  # of an earlier run in this folder
        shutil.rmtree(out / "incident")
    if ending["outcome"] == "diverged":
        held_out = (batch for _, batch in examples["validation"].in_order(examples["validation"].usable(), 60))
        ending["diagnosis"] = post_mortem(trainer, held_out, out / "incident")

    record = {
        "format": records.FORMAT,
        "protocol": records.PROTOCOL,
        **{name: getattr(cell, name) for name in ("recipe", "variant", "precision", "size", "stress", "seed", "key")},
        "settings_key": cell.settings_key,
        "corpus": corpus.summary["corpus"],
        "budget": cell.config.updates,
        "full_budget": cell.full_budget,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        **({"outcome": None, "reason": None, "wer": None, "held_out": None, "scores": [], "diagnosis": None} | ending),
        **_progress(trainer.history),
        "other_busy_cores": other_cores,
        "peak_memory_mb": peak_memory,
        "emulated": device.type == "cpu" and cell.precision != "fp32",
        "hardware": machine.hardware(device, ranks.size),
        "processes": ranks.size,
        "gpu": gpu,
        "teacher": targets.teacher,
    }
    exact = {
        "stress": cell.stress,
        "data": {name: corpus.summary[name] for name in ("fingerprint", "synthetic", "splits")},
        "overrides": cell.overrides,
        "config": cell.config.model_dump(mode="json"),
        "versions": machine.versions(),
        "commit": commit,
    }
    record = records.write_record(out / "record.json", record, exact)
    checkpoint.unlink(missing_ok=True)
    return record


def _smaller_batches(key: str) -> str:
    return f'Halve "{key}.seconds", and double "{key}.accumulate" to keep the batch.'


def _evaluate(
    cell: Cell, model: System, examples: dict[str, Examples], device: torch.device, out: Path
) -> dict[str, Any]:
    evaluator = Evaluator(cell, model, device)
    held_out = evaluator.held_out(examples["train"], examples["validation"])
    loss = held_out["loss"]
    if loss is not None and not math.isfinite(loss):
        return {"outcome": "diverged", "reason": records.FAILED_IN_EVALUATION, "held_out": held_out}
    scores = [
        score
        for babble in (None, *cell.config.decoding.babble_db)
        for score in evaluator.scores("test", examples["test"], babble, out)
    ]
    learned = loss is not None and loss < held_out["baseline_loss"]
    return {
        "outcome": "finished" if learned else "stalled",
        "reason": None if learned else f"no better on held-out data than {held_out['baseline']}",
        "wer": scores[0]["wer"] if scores else None,
        "held_out": held_out,
        "scores": scores + evaluator.scores("validation", examples["validation"], None, out),
    }


def _progress(history: History) -> dict[str, Any]:
    counts = ("updates", "nonfinite_losses", "skipped_updates", "first_nonfinite_update", "rollbacks")
    series = dict.fromkeys(name for point in history.points for name in point)
    return {
        **{name: getattr(history, name) for name in (*counts, "final_loss", "peaks", "training_seconds")},
        "audio_seconds_per_second": history.timed_audio_seconds / history.timed_seconds
        if history.timed_seconds
        else None,
        "curves": {name: [point.get(name) for point in history.points] for name in series},
    }
