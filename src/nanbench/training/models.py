"""Building a cell's model, and keeping a trained one."""

from pathlib import Path

import torch

from nanbench.configuration.cell import Cell
from nanbench.configuration.recipes import system_class
from nanbench.models.system import System, Task
from nanbench.precision.policy import dtype_of
from nanbench.tensor_files import load, save
from nanbench.training.batching import Examples
from nanbench.training.update import seed_torch

_STATISTICS_CLIPS = 500


def build_model(cell: Cell, task: Task) -> System:
    """In fp32 on the CPU, so that one seed gives the same weights in every precision and on every device."""
    kind = system_class(cell.recipe, cell.config.system)
    seed_torch(torch.device("cpu"), cell.seed, "weights")
    return kind(kind.Config.model_validate(cell.config.model), task)


def measure_data(model: System, examples: Examples) -> None:
    usable = examples.usable()
    model.measure_data(batch for _, batch in examples.in_order(usable[:: len(usable) // _STATISTICS_CLIPS + 1], 60))


def place_model(cell: Cell, model: System, device: torch.device) -> System:
    """On its device, with the weights in the dtype in which this cell holds them."""
    return model.to(device, dtype_of(cell.precision) if cell.config.half == "whole-model" else torch.float32)


def save_model(cell: Cell, task: Task, model: System, path: Path) -> None:
    about = {"recipe": cell.recipe, "system": cell.config.system, "settings": cell.config.model}
    sizes = {"vocabulary": task.vocabulary, "labels": task.labels}
    save(about | sizes | {"weights": model.state_dict()}, path)


def load_model(path: Path) -> System:
    """In fp32 and frozen, to serve as a teacher or a judge."""
    saved = load(path)
    kind = system_class(saved["recipe"], saved["system"])
    model = kind(kind.Config.model_validate(saved["settings"]), Task(saved["vocabulary"], saved["labels"]))
    model.load_state_dict(saved["weights"])
    return model.eval().requires_grad_(False)
