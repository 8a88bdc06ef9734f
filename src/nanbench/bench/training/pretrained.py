"""A run keeps its pre-trained model, and a run with the same pre-training goes on from it."""

from pathlib import Path
from typing import Any

from nanbench.bench.claims import Claim, has_other_code
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.training.kept import SavedCheckpoints
from nanbench.errors import InputError
from nanbench.tensor_files import load

PRETRAINED_FILE = "pretrained.pt"


def shared_state(folder: Path, spec: RunSpec, fingerprint: str) -> dict[str, Any] | None:
    """Returns that run's state where its pre-training ended, or at its last check before it failed, if it kept one."""
    claim = Claim.on(folder)
    if claim is None:
        raise InputError(f"{folder}: no run here, so there is no pre-training to share.")
    kept = SavedCheckpoints(folder)
    earlier = [kept.path(update) for update in kept.updates() if update < spec.config.pretraining_updates]
    path = next(filter(Path.exists, [folder / PRETRAINED_FILE, *reversed(earlier)]), None)
    if path is None or "pretraining" not in (state := load(path)):
        return None
    is_same = spec.pretraining_key and state["pretraining"] == spec.pretraining_key and claim.data == fingerprint
    if not is_same or has_other_code(folder, spec):
        raise InputError(f"{folder}: its pre-training is not this run's. Its settings, seed, data or code differ.")
    return state
