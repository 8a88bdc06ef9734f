"""One run from start to record."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.loading import default_workers
from nanbench.bench.data.targets import Targets
from nanbench.bench.models.building import build_model, place_model, save_model
from nanbench.bench.records import RECORD_FILE, Record, Told
from nanbench.bench.runtime import devices, machine
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.training.checking import Checker
from nanbench.bench.training.ending import Ending, evaluate, find_cause
from nanbench.bench.training.folder import MODEL_FILE, claim_folder, find_checkpoint, remove_earlier_results
from nanbench.bench.training.forks import Origin
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.pretrained import shared_state
from nanbench.bench.training.record_fields import data_fields, history_fields, settings_fields
from nanbench.bench.training.watched import mended_by_watch
from nanbench.bench.training.weight_use import WeightCensus
from nanbench.errors import InputError

_SMALLER_MODEL = 'The model itself does not fit: choose a smaller --size, or lower its "model" settings.'


def require_trainable(corpus: Corpus) -> None:
    for split in SPLITS[:2]:
        if not len(getattr(corpus, split)):
            raise InputError(f"{corpus.folder}: has no {split} utterances, so nothing can be trained on it.")


def make_trainer(
    spec: RunSpec, targets: Targets, device: torch.device, ranks: Ranks = ALONE, workers: int = 0
) -> Trainer:
    corpus = targets.corpus
    model = build_model(spec, targets.task)
    if model.needs_video and not corpus.summary["video"]:
        raise InputError(f"{corpus.folder}: has no video, which {spec.recipe} needs. Use grid, lrs or synthetic.")
    examples = targets.examples("train", video=model.needs_video)
    if model.measured_part and (measured := targets.measured.get(spec.config.system)):
        model.get_submodule(model.measured_part).load_state_dict(measured)
    else:
        model.measure_data(examples.for_statistics())
    model.load_initial_weights()
    return Trainer(spec, place_model(spec, model, device), examples, device, ranks, workers)


def train_and_score(
    spec: RunSpec,
    targets: Targets,
    out: Path,
    checkpoint_seconds: float = 30,
    ranks: Ranks = ALONE,
    workers: int | None = None,
    origin: Origin | None = None,
    pretrained: Path | None = None,
) -> Record | None:
    """Trains, scores and writes out/record.json, last of all. Every rank but the first only trains."""
    corpus = targets.corpus
    device = devices.find_device()
    commit = machine.commit()
    ended = claim_folder(spec, corpus, out, ranks)
    if ended:
        return ended

    machine.keep_freed_memory()
    machine.forget_peak_memory(device)
    gpu = devices.set_gpu_arithmetic(spec.config.gpu, device)
    forked_state = origin.state(spec, corpus) if origin else None
    spec, checkpoint = find_checkpoint(spec, corpus, out)
    if workers is None:
        workers = default_workers(device)
    with devices.enough_memory(_SMALLER_MODEL):
        trainer = make_trainer(spec, targets, device, ranks, workers)
    model = trainer.model
    other_work = machine.OtherWork()
    examples = {split: targets.examples(split, video=model.needs_video) for split in SPLITS}
    checker = Checker(trainer, examples, corpus.summary["fingerprint"], out)
    census = WeightCensus(trainer.updater) if spec.precision == BF16_TRUE else None

    if origin and forked_state:
        _start_fork(trainer, forked_state, origin)
    elif pretrained and not checkpoint.exists():
        _start_from_pretraining(trainer, pretrained, corpus)
    if ranks.leads and not checkpoint.exists():
        checker.kept.clear()

    with ranks.together(device), devices.enough_memory(lambda: _smaller_batches(trainer.batch_key)):
        nan_reason, findings = _train(trainer, checker, checkpoint, checkpoint_seconds)
        other_cores = other_work.cores(own=ranks.local_seconds(other_work.own_seconds()))
    if not ranks.leads:
        return None

    remove_earlier_results(out)
    weight_use = census.take() if census else None
    if nan_reason:
        ending = Ending("diverged", nan_reason, checker.last_finite)
    else:
        with devices.enough_memory('Scoring does not fit: lower "decoding.beam".'):
            ending = evaluate(trainer, checker, examples, out)
        save_model(spec, targets.task, model, out / MODEL_FILE)
    peak_memory = machine.peak_memory_mb(device)  # before a diagnosis, which needs more
    diagnosis = find_cause(trainer, examples["validation"], out) if ending.outcome == "diverged" else None

    record = Record(
        **settings_fields(spec),
        **data_fields(targets, reads_video=model.needs_video),
        **history_fields(trainer.history, spec.precision),
        **vars(ending),
        parameters=sum(weight.numel() for weight in model.parameters()),
        wer=next((score.wer for score in ending.scores if score.split == "test"), None),
        learned=checker.has_learned,
        diagnosis=diagnosis,
        findings=findings,
        weight_use=weight_use,
        other_busy_cores=other_cores,
        peak_memory_mb=peak_memory,
        processes=ranks.size,
        gpu=gpu,
        versions=machine.versions(),
        commit=commit,
    )
    record.write(out / RECORD_FILE)
    checkpoint.unlink(missing_ok=True)
    return record


def _train(trainer: Trainer, checker: Checker, checkpoint: Path, seconds: float) -> tuple[str | None, list[Told]]:
    """Returns why the run ended in NaN, if it did, and what a watch found on the way."""
    watching: AbstractContextManager[list[Told]] = nullcontext([])
    if trainer.spec.config.watch_mend:
        watching = mended_by_watch(checkpoint.parent)
    with watching as findings:
        nan_reason = trainer.train(checkpoint, seconds, checker, checker.keep_pretrained)
    trainer.stop_loading()
    return nan_reason, findings


def _smaller_batches(key: str) -> str:
    return f'Halve "{key}.seconds", and double "{key}.accumulate" to keep the batch.'


def _start_from_pretraining(trainer: Trainer, folder: Path, corpus: Corpus) -> None:
    state = shared_state(folder, trainer.spec, corpus.summary["fingerprint"])
    if state:
        trainer.restore(state)


def _start_fork(trainer: Trainer, state: dict[str, Any], origin: Origin) -> None:
    theirs = {name: value.shape for name, value in state["model"].items()}
    own = {name: value.shape for name, value in trainer.model.state_dict().items()}
    differing = sorted(name for name in theirs | own if theirs.get(name) != own.get(name))
    if differing:
        raise InputError(f'{origin.folder}: its model is not this one, so it cannot be forked: see "{differing[0]}".')
    trainer.start_from(state)
