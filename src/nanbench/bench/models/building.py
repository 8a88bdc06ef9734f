"""Building a run's model, and keeping a trained one."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.bench.config.own_remedies import remedy_file, remedy_hooks
from nanbench.bench.config.recipes import own_model, system_settings
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.system import System, Task
from nanbench.bench.seeds import seed_torch
from nanbench.errors import InputError
from nanbench.precision.policy import dtype_of
from nanbench.tensor_files import load, save
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import recast


def system_class(recipe: str, system: str) -> type[System]:
    """Returns the class `Model` of a built-in module, or of a Python file beside the recipe."""
    system_settings(recipe, system)  # which refuses any other
    if system.endswith(".py"):
        return own_model(recipe, system)
    return importlib.import_module(f"nanbench.bench.models.systems.{system}").Model


def build_model(spec: RunSpec, task: Task) -> System:
    """Builds it in fp32 on the CPU, so that one seed gives the same weights in every precision and on every device."""
    kind = system_class(spec.recipe, spec.config.system)
    seed_torch(torch.device("cpu"), spec.seed, "weights")
    return kind(kind.Config.model_validate(spec.config.model), task)


def place_model(spec: RunSpec, model: System, device: torch.device) -> System:
    """Puts it on its device, with the weights in the dtype in which this run holds them."""
    model.to(device, dtype_of(spec.number_format) if spec.is_whole_model else torch.float32)
    for module in model.modules() if spec.config.fp32_batch_norm else ():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.float()  # its weights too, as torch wants them in the dtype of the statistics
    _change(model, spec.config.remedy, spec.seed)
    return model


def _change(model: System, remedy: str | None, seed: int = 0) -> None:
    """Applies the user's own remedy. What that adds goes to the model's device, and keeps the dtype it was given."""
    change_model = remedy_hooks(remedy).get("change_model")
    if not change_model:
        return
    first = next(model.parameters())
    device = first.device
    dtype = first.dtype
    known = _state_of(model)
    seed_torch(torch.device("cpu"), seed, "remedy")
    change_model(model)
    added = _state_of(model) - known
    for tensor in added:
        tensor.data = tensor.data.to(device)
    if dtype in HALF_DTYPES:
        _join_to_half_model(model, {tensor for tensor in added if tensor.dtype == torch.float32}, dtype)
    if "forward" in vars(model):
        raise InputError(
            f"{remedy_file(remedy or '')}: changes the whole model's forward, which the benchmark never calls. "
            "Name a module, or choose the precision in the suite."
        )


def _state_of(module: nn.Module, *, recurse: bool = True) -> set[Tensor]:
    return {*module.parameters(recurse), *module.buffers(recurse)}


def _join_to_half_model(module: nn.Module, wide: set[Tensor], half: torch.dtype) -> None:
    """A new fp32 layer gets fp32 inputs. A module that holds new fp32 state hands half outputs back to the model."""
    state = {tensor for tensor in _state_of(module) if tensor.is_floating_point()}
    is_new_layer = bool(state) and state <= wide
    if is_new_layer:
        module.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
    if is_new_layer or _state_of(module, recurse=False) & wide:
        module.register_forward_hook(lambda _module, _inputs, output: recast(output, (torch.float32,), half))
    if not is_new_layer:
        for child in module.children():
            _join_to_half_model(child, wide, half)


def _widen_inputs(_module: nn.Module, args: Any, kwargs: Any) -> Any:
    return recast((args, kwargs), HALF_DTYPES, torch.float32)


def save_model(spec: RunSpec, task: Task, model: System, path: Path) -> None:
    about: dict[str, object] = {"recipe": spec.recipe, "system": spec.config.system, "settings": spec.config.model}
    about |= {"remedy": spec.config.remedy} if spec.config.remedy else {}
    sizes = {"vocabulary": task.vocabulary, "labels": task.labels}
    save(about | sizes | {"weights": model.state_dict()}, path)


def load_model(path: Path) -> System:
    """Loads it in fp32 and frozen, to serve as a teacher or a judge."""
    saved = load(path)
    kind = system_class(saved["recipe"], saved["system"])
    model = kind(kind.Config.model_validate(saved["settings"]), Task(saved["vocabulary"], saved["labels"]))
    _change(model, saved.get("remedy"))
    model.load_state_dict(saved["weights"])
    return model.eval().requires_grad_(False)
