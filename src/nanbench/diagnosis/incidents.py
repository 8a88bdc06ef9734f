"""An incident: a failing step on disk, as a folder with incident.json and step.pt. Loading runs no pickled code."""

import os
import warnings
from collections import namedtuple
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.capture.ranks import own_rank
from nanbench.diagnosis.diagnose import examine
from nanbench.diagnosis.reruns import LossFunction, Rerun
from nanbench.errors import InputError
from nanbench.files import write_json
from nanbench.findings.diagnosis import INCIDENT_FILE, INCIDENT_FORMAT, Diagnosis, not_repeated, read_incident
from nanbench.precision.policy import dtype_of
from nanbench.tensor_files import load, save
from nanbench.torch_compat.nested import fields_of, map_tensors, tensors_in
from nanbench.torch_compat.wrappers import unwrapped
from nanbench.tracing.snapshot import plain_tensors
from nanbench.tracing.state import left_as_found, named_state, random_state, set_random_state

INCIDENTS = "incidents"
_STEP_FILE = "step.pt"


@dataclass(frozen=True)
class Incident:
    """This holds all that a step read, as it was before the step."""

    batch: Any
    state: dict[str, Tensor]
    evaluating: list[str]  # the modules that were not in training mode
    random_state: dict[str, Any]
    precision: str
    loss_scale: float
    # For each tensor of the batch, whether it stayed on the CPU beside a model on a GPU, as lengths often must.
    on_host: Sequence[bool] = ()
    stock_autocast: bool = False  # the step ran on a CPU in torch's own arithmetic, and not in CUDA's
    attributes: dict[str, Tensor] = field(default_factory=dict)  # tensors that modules hold, but not as buffers

    @classmethod
    def of(
        cls,
        model: nn.Module,
        batch: Any,
        randomness: dict[str, Any] | None,
        precision: str,
        scale: float,
        stock_autocast: bool = False,
    ) -> "Incident":
        """Makes one of the model as it is now.

        What a later step may write is copied to the host; the weights are not.
        """
        state = {name: weight.detach() for name, weight in model.named_parameters()}
        buffers, plain = (
            {name: each.detach().to("cpu", copy=True) for name, each in some}
            for some in (model.named_buffers(), plain_tensors(model).items())
        )
        evaluating = [name for name, module in model.named_modules() if not module.training]
        device = _device_of(model)
        randomness = dict(randomness or random_state())
        if device.type == "cuda" and "cudas" in randomness:
            randomness["cuda"] = randomness["cudas"][device.index or 0]
        on_host = [device.type != "cpu" and tensor.is_cpu for tensor in tensors_in(batch)]
        return cls(batch, state | buffers, evaluating, randomness, precision, scale, on_host, stock_autocast, plain)

    def save(self, folder: Path, facts: dict[str, Any], diagnosis: Diagnosis | None) -> None:
        """It holds a batch of someone's speech, so only its owner may read it."""
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        save(vars(self) | {"batch": _packed(self.batch)}, folder / _STEP_FILE)
        about = {"format": INCIDENT_FORMAT, **facts, "precision": self.precision, "loss_scale": self.loss_scale}
        write_json(folder / INCIDENT_FILE, about | {"diagnosis": diagnosis and diagnosis.to_dict()})
        for name in (_STEP_FILE, INCIDENT_FILE):
            (folder / name).chmod(0o600)

    def diagnose(self, model: nn.Module, loss_fn: LossFunction, spoilt: str = "loss") -> Diagnosis:
        with self.rerun(model, loss_fn) as rerun:
            diagnosis = examine(rerun, may_underflow=spoilt == "stall")
        if diagnosis.ok:
            return not_repeated(self.precision, spoilt)
        return diagnosis

    @contextmanager
    def rerun(self, model: nn.Module, loss_fn: LossFunction) -> Iterator[Rerun]:
        model = unwrapped(model)
        own = named_state(model)
        strangers = sorted(own.keys() ^ self.state.keys())
        if strangers:
            raise InputError(f"The incident is of another model: only one of the two has {strangers[0]}.")
        for name, weight in model.named_parameters():
            if weight.shape != self.state[name].shape:
                raise InputError(
                    f"The incident is of another model: its {name} has the shape {tuple(self.state[name].shape)}."
                )
        device = _device_of(model)
        with left_as_found(model):
            for name, tensor in own.items():
                tensor.data = self.state[name].to(tensor.device)
            for name, module in model.named_modules():
                module.training = name not in self.evaluating
            for name, tensor in self.attributes.items():
                owner, _, own_name = name.rpartition(".")
                place = getattr(getattr(model.get_submodule(owner), own_name, None), "device", device)
                if own_name not in vars(nn.Module) and not own_name.startswith("__"):
                    vars(model.get_submodule(owner))[own_name] = tensor.to(place, copy=True)
            set_random_state(self.random_state, device)
            stays = iter(self.on_host)
            batch = map_tensors(lambda tensor: tensor if next(stays, False) else tensor.to(device), self.batch)
            rerun = Rerun.of(model, loss_fn, batch, self.precision, self.loss_scale, None)
            if self.stock_autocast and device.type == "cpu":
                region = torch.autocast("cpu", dtype_of(self.precision), enabled=not rerun.whole_model)
                rerun = replace(rerun, loss_fn=region(loss_fn), as_written=self.precision)
            yield rerun


def _device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in named_state(model).values()), torch.device("cpu"))


def free_folder(parent: Path, step: int, most: int) -> Path | None:
    """The first incidents of each rank are kept, since later ones mostly follow from them. Earlier runs' count too."""
    rank = own_rank()
    prefix = "step" if rank is None else f"rank{rank}-step"
    if len(list(parent.glob(f"{prefix}*/{INCIDENT_FILE}"))) >= most:
        return None
    folders = (parent / f"{prefix}{step}{f'-{again}' if again else ''}" for again in count())
    return next(folder for folder in folders if not folder.exists())


def replay(incident: str | os.PathLike[str], model: nn.Module, loss_fn: LossFunction) -> Diagnosis:
    """Runs a saved step again on a model of the same architecture, which is left as it was found."""
    folder, about = read_incident(Path(incident))
    saved = load(folder / _STEP_FILE)
    del saved["format"]
    return Incident(**saved | {"batch": _unpacked(saved["batch"])}).diagnose(
        model, loss_fn, about.get("spoilt") or "loss"
    )


class _Fields(dict[Any, Any]):
    """Stands for a dataclass or a mapping of the user's, whose class a safe loader cannot bring back."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _packed(value: Any) -> tuple[str, Any]:
    if isinstance(value, Tensor):
        return "plain", value.detach().as_subclass(Tensor).clone()
    if value is None or type(value) in (bool, int, float, str):
        return "plain", value
    if isinstance(value, list | tuple):
        if hasattr(value, "_fields"):
            return "named tuple", {name: _packed(item) for name, item in zip(value._fields, value, strict=True)}
        return "list" if isinstance(value, list) else "tuple", [_packed(item) for item in value]
    fields = fields_of(value)
    if fields is not None:
        return "fields", [(_packed(key), _packed(item)) for key, item in fields.items()]
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy's arrays and scalars
        is_array = value.ndim and value.dtype.kind in "biufc"
        if is_array:
            return ("array", torch.tensor(value.copy()))
        return _packed(value.tolist())
    if not isinstance(value, os.PathLike | str):
        warnings.warn(f"The incident keeps the batch's {type(value).__name__} only as text.", stacklevel=1)
    return "plain", str(value)


def _unpacked(packed: tuple[str, Any]) -> Any:
    kind, value = packed
    if kind == "named tuple":
        return namedtuple("Batch", value)(*map(_unpacked, value.values()))
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_unpacked, value))
    if kind == "fields":
        return _Fields((_unpacked(key), _unpacked(item)) for key, item in value)
    return value.numpy() if kind == "array" else value
