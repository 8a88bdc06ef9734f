"""What only a GPU can confirm: that it does what the CPU's emulation says it would."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.schema import Gpu
from nanbench.bench.corpora.clip import MOUTH_SIZE, SAMPLES_PER_FRAME
from nanbench.bench.models.building import build_model, place_model
from nanbench.bench.models.system import Batch, Step, Task
from nanbench.bench.runtime.devices import enough_memory, set_gpu_arithmetic
from nanbench.bench.training.loop import on_device
from nanbench.bench.training.update import Updater, forward_context
from nanbench.errors import InputError
from nanbench.precision.policy import arithmetic

_CPU = torch.device("cpu")
_UNITS, _LABELS = 29, 100
# Each gets a half matrix of ones, as from a linear layer under autocast. Some results fit fp16 and some do not.
_PROBES: dict[str, Callable[[Tensor], Tensor]] = {
    "product": lambda x: x.float() @ x,
    "product past the limit": lambda x: (100 * x) @ (100 * x),
    "product that cancels": lambda x: torch.cat([200 * x, -200 * x], 1) @ torch.cat([200 * x, 200 * x]),
    "convolution past the limit": lambda x: F.conv1d(100 * x[None], 100 * x[..., None]),
    "sum": lambda x: (1000 * x).sum(),
    "exp": lambda x: (12 * x).exp(),
    "square": lambda x: (300 * x).pow(2),
    "softmax": lambda x: x.softmax(-1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "mask added in place": lambda x: x.clone().add_(torch.full_like(x, -1e9, dtype=torch.float32)).softmax(-1),
    "saturated sigmoid": lambda x: (1 - (9 * x).sigmoid()).log(),
}


class Check(NamedTuple):
    name: str
    found: str
    expected: str

    @property
    def holds(self) -> bool:
        return self.found == self.expected

    def __str__(self) -> str:
        return (
            f"ok      {self.name}: {self.found}"
            if self.holds
            else f"FAILED  {self.name}: {self.found}, not {self.expected}"
        )


def checks(device: torch.device) -> Iterator[Check]:
    set_gpu_arithmetic(Gpu(), device)
    halves = ["fp16", *(["bf16"] if device.type == "cpu" or torch.cuda.is_bf16_supported(False) else [])]
    for precision, (name, probe) in product(halves, _PROBES.items()):
        yield Check(f"{name} in {precision}", *(_probed(probe, precision, where) for where in (device, _CPU)))
    yield Check("fp32 products", _product_precision(device), "every bit is kept")
    yield Check("running out of memory", _out_of_memory(device), "a clear error")
    for recipe in recipe_files():
        for variant, precision in product(("reported", "fixed"), ("fp32", *halves)):
            cell = Cell.of(recipe, variant, precision, overrides={"scaler.initial": 4})
            if cell.config.system != "espnet" or find_spec("espnet2"):
                yield Check(f"{recipe} {variant} in {precision}", *(_outcome(cell, where) for where in (device, _CPU)))


def _probed(probe: Callable[[Tensor], Tensor], precision: str, device: torch.device) -> str:
    with arithmetic(precision, whole_model=False, device=device):
        result = probe(torch.ones(16, 1, device=device) @ torch.ones(1, 16, device=device))
    return f"{str(result.dtype).removeprefix('torch.')}, {float(result.flatten()[0]):.3g}"


def _product_precision(device: torch.device) -> str:
    """TF32 has 10 bits after the point, and would round this to 1."""
    values = torch.full((256, 256), 1 + 2**-20, device=device)
    return "every bit is kept" if torch.equal(values @ torch.eye(256, device=device), values) else "bits are lost"


def _out_of_memory(device: torch.device) -> str:
    try:
        with enough_memory(""):
            torch.empty(2**50, device=device)
    except InputError:
        return "a clear error"
    return "no error"


def noise_batch(*lengths: int, tokens: int, seed: int, dtype: torch.dtype = torch.float32) -> Batch:
    """Random clips of so many samples, with all that any recipe reads."""
    samples, generator = torch.tensor(lengths), torch.Generator().manual_seed(seed)
    clips, longest = len(lengths), max(lengths)
    frames = (clips, longest // SAMPLES_PER_FRAME + 1, MOUTH_SIZE, MOUTH_SIZE)
    sound = torch.randn(clips, longest, generator=generator, dtype=dtype) / 10
    return {
        "sound": sound * (torch.arange(longest) < samples[:, None]),
        "samples": samples,
        "tokens": torch.randint(1, _UNITS, (clips, tokens), generator=generator),
        "token_counts": torch.full_like(samples, tokens),
        "mouths": torch.randint(256, frames, generator=generator, dtype=torch.uint8),
        "labels": torch.randint(_LABELS, (clips, longest // 160 + 1), generator=generator),
    }


def _outcome(cell: Cell, device: torch.device) -> str:
    """Of an update in each stage, and of evaluation. Dropout differs between devices, so the values would too."""
    model = place_model(cell, build_model(cell, Task(_UNITS, _LABELS)), device)
    # As long as a GRID clip, at which length AVEC's mask hides a whole row.
    updater, batch = Updater(cell, model, device), on_device(noise_batch(47_648, 40_000, tokens=8, seed=0), device)
    for pretraining in (True, False) if cell.config.pretraining else (False,):
        if updater.update([batch], Step(pretraining, 0.9), 1e-5, 0).failure:
            return "not finite"
    with torch.no_grad(), forward_context(cell, device):
        return "finite" if model.eval().held_out_loss(batch).total.isfinite() else "not finite in evaluation"
