"""Randomness that depends on where a run is, not on how it got there. So a resumed run is the same run."""

import numpy as np
import torch

from nanbench.bench.corpora.clip import stable_hash


def seed_of(*parts: object) -> int:
    return stable_hash(repr(parts)) % 2**32


def random_for(*parts: object) -> np.random.RandomState:
    return np.random.RandomState(seed_of(*parts))


def seed_torch(device: torch.device, *parts: object) -> None:
    torch.default_generator.manual_seed(seed_of(*parts))
    if device.type == "cuda":
        torch.cuda.manual_seed(seed_of(*parts))
