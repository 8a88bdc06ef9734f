"""Records for tests of the tables: a released one, with whatever a test changes."""

import json
from pathlib import Path

from nanbench.bench.analysis.speed import Speed, Timing


def scored(wer, split="test", reading="beam"):
    """Eight utterances of 100 words each."""
    return [{"split": split, "subset": None, "condition": "clean", "reading": reading, "tally": [[wer, 100, 8]]}]


BASE = json.loads((Path(__file__).parent / "released/c8e195c/parent/record.json").read_text())
BASE |= {"variant": "reported", "precision": "fp32", "outcome": "finished", "scores": scored(20), "overrides": {}}
BASE |= {"budget": 100, "full_budget": 100, "other_busy_cores": 0, "audio_seconds_per_second": 50}
BASE.pop("gpu")


def run(variant="reported", precision="fp16", seed=0, wer=20, **changes):
    """A WER of None is a NaN."""
    ending = {"outcome": "diverged", "scores": []} if wer is None else {"scores": scored(wer)}
    names = {"key": f"{variant}-{precision}-{seed}", "settings_key": variant}
    return {"variant": variant, "precision": precision, "seed": seed} | names | ending | changes


def seeds(variant, precision, *wers, **changes):
    return [run(variant, precision, seed, wer, **changes) for seed, wer in enumerate(wers)]


def timing(variant, precision, ratio, **changes):
    usual = {"emulated": False, "finite": True, "peak_memory_mb": 100, "other_busy_cores": 0, "native": True}
    return Timing(
        variant=variant, precision=precision, ratios=[ratio], **{"audio_seconds_per_second": 50} | usual | changes
    )


def speed(*timings, hardware="a CPU, 1 thread"):
    about = {"recipe": BASE["recipe"], "size": BASE["size"], "overrides": {}, "corpus": None, "stage": "training"}
    return Speed(**about, hardware=hardware, gpu=None, versions={}, commit=None, batch_seconds=8, timings=list(timings))
