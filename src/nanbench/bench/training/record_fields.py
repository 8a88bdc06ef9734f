"""The parts of a record that follow from a run's settings, its data and its history."""

from typing import Any

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.data.targets import Targets
from nanbench.bench.records import Data, rounded
from nanbench.bench.runtime import machine
from nanbench.bench.training.history import History

_IDENTITY = (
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

_COUNTS = ("updates", "nonfinite_losses", "skipped_updates", "first_nonfinite_update", "rollbacks")


def settings_fields(spec: RunSpec) -> dict[str, Any]:
    return {
        **{name: getattr(spec, name) for name in _IDENTITY},
        "budget": spec.config.updates,
        "overrides": dict(spec.overrides),
        "config": spec.config.model_dump(mode="json"),
    }


def data_fields(targets: Targets, *, reads_video: bool) -> dict[str, Any]:
    corpus = targets.corpus
    sound = None if reads_video else corpus.summary.get("sound")
    data = Data.model_validate(corpus.summary | {"transcripts": corpus.transcripts, "sound": sound})
    return {"corpus": corpus.summary["corpus"], "data": data, "teacher": targets.teacher}


def history_fields(history: History, precision: str) -> dict[str, Any]:
    series = dict.fromkeys(name for point in history.points for name in point)
    speed = history.timed_audio_seconds / history.timed_seconds if history.timed_seconds else None
    measured = {
        **{name: getattr(history, name) for name in (*_COUNTS, "final_loss", "peaks", "training_seconds")},
        "audio_seconds_per_second": speed,
        "curves": {name: [point.get(name) for point in history.points] for name in series},
    }
    return {
        **rounded(measured),
        "held_out_curve": history.checks,
        "hardware": " then ".join(history.machines),
        "emulated": precision != "fp32" and any(map(machine.is_cpu, history.machines)),
    }
