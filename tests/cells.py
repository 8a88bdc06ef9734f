"""Models and batches for tests that need no corpus."""

import torch

from nanbench.bench.config.cell import Cell
from nanbench.bench.measuring.gpu_checks import noise_batch
from nanbench.bench.models.building import build_model
from nanbench.bench.models.system import Step, Task


def model_of(recipe, variant="reported", size="tiny", task=None, **overrides):
    cell = Cell.of(
        recipe, variant, size=size, overrides={key.replace("__", "."): value for key, value in overrides.items()}
    )
    return build_model(cell, task or Task(29, 100))


def batch_of(*samples, dtype=torch.float32):
    return noise_batch(*samples, tokens=3, seed=1, dtype=dtype)


def summed_loss(model, batch, pretraining=False):
    """Of all phases, with the same dropout and masks each time."""
    torch.manual_seed(2)
    return sum(loss.total / loss.count for loss in model.losses(batch, Step(pretraining, 0.9)))
