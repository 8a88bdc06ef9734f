"""Models and batches for tests that need no corpus."""

import torch

from nanbench.configuration.cell import Cell
from nanbench.models.system import Step, Task
from nanbench.training.models import build_model


def model_of(recipe, variant="reported", size="tiny", task=None, **overrides):
    cell = Cell.of(
        recipe, variant, size=size, overrides={key.replace("__", "."): value for key, value in overrides.items()}
    )
    return build_model(cell, task or Task(29, 100))


def batch_of(*samples, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    lengths, longest = torch.tensor(samples), max(samples)
    sound = torch.randn(len(samples), longest, generator=generator, dtype=dtype) / 10
    return {
        "sound": sound * (torch.arange(longest) < lengths[:, None]),
        "samples": lengths,
        "tokens": torch.randint(1, 29, (len(samples), 3), generator=generator),
        "token_counts": torch.full_like(lengths, 3),
        "mouths": torch.randint(
            256, (len(samples), longest // 640 + 1, 96, 96), generator=generator, dtype=torch.uint8
        ),
        "labels": torch.randint(100, (len(samples), longest // 160 + 1), generator=generator),
    }


def summed_loss(model, batch, pretraining=False):
    """Of all phases, with the same dropout and masks each time."""
    torch.manual_seed(2)
    return sum(loss.total / loss.count for loss in model.losses(batch, Step(pretraining, 0.9)))
