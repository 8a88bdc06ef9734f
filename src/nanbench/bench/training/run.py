"""One cell from start to record."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from nanbench.bench.claims import CLAIM_FILE, Claim, require_own
from nanbench.bench.config.cell import Cell, digest
from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.loading import default_workers
from nanbench.bench.data.targets import Targets
from nanbench.bench.models.building import build_model, place_model, save_model
from nanbench.bench.records import RECORD_FILE, Data, HeldOut, Record, Score, Told, rounded
from nanbench.bench.runtime import devices, machine
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.bench.training.checking import Checker
from nanbench.bench.training.evaluation import Evaluator
from nanbench.bench.training.forks import Origin
from nanbench.bench.training.history import History
from nanbench.bench.training.loop import Trainer
from nanbench.bench.training.post_mortem import post_mortem
from nanbench.bench.training.pretrained import shared_state
from nanbench.bench.training.watched import mended_by_watch
from nanbench.bench.training.weight_use import WeightCensus
from nanbench.errors import InputError
from nanbench.findings.diagnosis import INCIDENT_FILE

MODEL_FILE = "model.pt"


@dataclass(frozen=True)
class _Ending:
    outcome: Literal["finished", "diverged", "stalled"]
    reason: str | None = None
    held_out: HeldOut | None = None
    scores: list[Score] = field(default_factory=list)


def require_trainable(corpus: Corpus) -> None:
    for split in SPLITS[:2]:
        if not len(getattr(corpus, split)):
            raise InputError(f"{corpus.folder}: has no {split} utterances, so nothing can be trained on it.")


def make_trainer(cell: Cell, targets: Targets, device: torch.device, ranks: Ranks = ALONE, workers: int = 0) -> Trainer:
    corpus = targets.corpus
    model = build_model(cell, targets.task)
    if model.needs_video and not corpus.summary["video"]:
        raise InputError(f"{corpus.folder}: has no video, which {cell.recipe} needs. Use grid, lrs or synthetic.")
    examples = targets.examples("train", video=model.needs_video)
    if model.measured_part and (measured := targets.measured.get(cell.config.system)):
        model.get_submodule(model.measured_part).load_state_dict(measured)
    else:
        model.measure_data(examples.for_statistics())
    model.load_initial_weights()
    return Trainer(cell, place_model(cell, model, device), examples, device, ranks, workers)


def _checkpoint(cell: Cell, corpus: Corpus, out: Path) -> tuple[Cell, Path]:
    """A run that began under an earlier protocol goes on, and its record names that protocol."""
    cells = [replace(cell, protocol=protocol) for protocol in range(cell.protocol, 0, -1)]
    paths = [out / f"checkpoint-{digest([each.key, corpus.summary['fingerprint']])}.pt" for each in cells]
    return next((pair for pair in zip(cells, paths, strict=True) if pair[1].exists()), (cell, paths[0]))


def claim_folder(cell: Cell, corpus: Corpus, out: Path, ranks: Ranks = ALONE) -> Record | None:
    """Refuses a folder that is not this run's own. Returns the record if the run has ended already."""
    cell, checkpoint = _checkpoint(cell, corpus, out)
    require_own(out, cell, corpus.summary["fingerprint"], checkpoint)
    if (out / RECORD_FILE).exists():
        return Record.read(out / RECORD_FILE)
    if ranks.leads:
        Claim.of(cell, corpus.summary["fingerprint"]).write(out / CLAIM_FILE)
    return None


def run_cell(
    cell: Cell,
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
    ended = claim_folder(cell, corpus, out, ranks)
    if ended:
        return ended
    machine.keep_freed_memory()
    machine.forget_peak_memory(device)
    gpu = devices.set_gpu_arithmetic(cell.config.gpu, device)
    start = origin.state(cell, corpus) if origin else None
    cell, checkpoint = _checkpoint(cell, corpus, out)
    with devices.enough_memory(
        'The model itself does not fit: choose a smaller --size, or lower its "model" settings.'
    ):
        trainer = make_trainer(cell, targets, device, ranks, default_workers(device) if workers is None else workers)
    model = trainer.model
    other_work = machine.OtherWork()
    examples = {split: targets.examples(split, video=model.needs_video) for split in SPLITS}

    checker = Checker(trainer, examples, corpus.summary["fingerprint"], out)
    census = WeightCensus(trainer.updater) if cell.precision == BF16_TRUE else None
    if origin and start:
        _start_fork(trainer, start, origin)
    elif (
        pretrained
        and not checkpoint.exists()
        and (shared := shared_state(pretrained, cell, corpus.summary["fingerprint"]))
    ):
        trainer.restore(shared)
    if ranks.leads and not checkpoint.exists():
        checker.kept.clear()

    watching: AbstractContextManager[list[Told]] = mended_by_watch(out) if cell.config.watch_mend else nullcontext([])
    with ranks.together(device), devices.enough_memory(lambda: _smaller_batches(trainer.batch_key)):
        with watching as findings:
            divergence = trainer.train(checkpoint, checkpoint_seconds, checker, checker.keep_pretrained)
        trainer.stop_loading()
        other_cores = other_work.cores(own=ranks.local_seconds(other_work.own_seconds()))
    if not ranks.leads:
        return None

    _remove_earlier_results(out)
    history = trainer.history
    weight_use = census.take() if census else None
    if divergence:
        ending = _Ending("diverged", divergence, checker.last_finite)
    else:
        with devices.enough_memory('Scoring does not fit: lower "decoding.beam".'):
            ending = _evaluate(trainer, checker, examples, out)
        save_model(cell, targets.task, model, out / MODEL_FILE)
    peak_memory = machine.peak_memory_mb(device)
    diagnosis = None
    if ending.outcome == "diverged":
        held_out = (batch for _, batch in examples["validation"].in_order(examples["validation"].usable(), 60))
        diagnosis = post_mortem(trainer, held_out, out / "incident")

    axes = (
        "protocol",
        "recipe",
        "variant",
        "stands_for",
        "precision",
        "size",
        "stress",
        "seed",
        "key",
        "settings_key",
        "code",
        "full_budget",
        "parent",
    )
    record = Record(
        **{name: getattr(cell, name) for name in axes},
        corpus=corpus.summary["corpus"],
        budget=cell.config.updates,
        parameters=sum(weight.numel() for weight in model.parameters()),
        **vars(ending),
        wer=next((score.wer for score in ending.scores if score.split == "test"), None),
        learned=checker.has_learned,
        held_out_curve=history.checks,
        diagnosis=diagnosis,
        findings=findings,
        weight_use=weight_use,
        **rounded(_progress(history)),
        other_busy_cores=other_cores,
        peak_memory_mb=peak_memory,
        emulated=cell.precision != "fp32" and any(map(machine.is_cpu, history.machines)),
        hardware=" then ".join(history.machines),
        processes=ranks.size,
        gpu=gpu,
        teacher=targets.teacher,
        data=_data_read(corpus, video=model.needs_video),
        overrides=dict(cell.overrides),
        config=cell.config.model_dump(mode="json"),
        versions=machine.versions(),
        commit=commit,
    )
    record.write(out / RECORD_FILE)
    checkpoint.unlink(missing_ok=True)
    return record


def _data_read(corpus: Corpus, *, video: bool) -> Data:
    sound = None if video else corpus.summary.get("sound")
    return Data.model_validate(corpus.summary | {"transcripts": corpus.transcripts, "sound": sound})


def _remove_earlier_results(out: Path) -> None:
    """Of an earlier attempt at this run, which on another machine may have ended otherwise."""
    if (out / "incident" / INCIDENT_FILE).exists():
        shutil.rmtree(out / "incident")
    written = [
        f"{place}{split}{name}"
        for split in SPLITS[1:]
        for place, name in (("transcripts/", "-*.txt"), ("samples/", "/*.wav"))
    ]
    for path in [path for pattern in (RECORD_FILE, MODEL_FILE, *written) for path in out.glob(pattern)]:
        path.unlink()
    for folder in (*out.glob("samples/*/"), out / "samples", out / "transcripts"):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _smaller_batches(key: str) -> str:
    return f'Halve "{key}.seconds", and double "{key}.accumulate" to keep the batch.'


def _start_fork(trainer: Trainer, state: dict[str, Any], origin: Origin) -> None:
    shapes = [
        {name: value.shape for name, value in some.items()} for some in (state["model"], trainer.model.state_dict())
    ]
    differing = sorted(name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name))
    if differing:
        raise InputError(f'{origin.folder}: its model is not this one, so it cannot be forked: see "{differing[0]}".')
    trainer.start_from(state)


def _evaluate(trainer: Trainer, checker: Checker, examples: dict[str, Examples], out: Path) -> _Ending:
    held_out, is_finite = checker.measure()
    checker.note(held_out)
    if not is_finite:
        return _Ending("diverged", "the held-out loss is not finite", held_out)
    if held_out is None:
        return _Ending("finished")
    evaluator = Evaluator(trainer.cell, trainer.model, trainer.device)
    decoding = trainer.cell.config.decoding
    tests = [] if trainer.cell.config.sweep else [("test", babble) for babble in (None, *decoding.babble_db)]
    conditions = [*tests, ("validation", None)]
    conditions *= not held_out.pretraining  # such a model recognises nothing yet
    scores = [score for split, babble in conditions for score in evaluator.scores(split, examples[split], babble, out)]
    if held_out.loss is not None and held_out.loss < held_out.baseline_loss:
        return _Ending("finished", None, held_out, scores)
    return _Ending("stalled", f"no better on held-out data than {held_out.baseline}", held_out, scores)


def _progress(history: History) -> dict[str, Any]:
    counts = ("updates", "nonfinite_losses", "skipped_updates", "first_nonfinite_update", "rollbacks")
    series = dict.fromkeys(name for point in history.points for name in point)
    speed = history.timed_audio_seconds / history.timed_seconds if history.timed_seconds else None
    return {
        **{name: getattr(history, name) for name in (*counts, "final_loss", "peaks", "training_seconds")},
        "audio_seconds_per_second": speed,
        "curves": {name: [point.get(name) for point in history.points] for name in series},
    }
