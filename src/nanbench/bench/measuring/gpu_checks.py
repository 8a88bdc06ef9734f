"""What only a GPU can confirm: that it does what the CPU's emulation says it would."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from nanbench.bench.config.recipes import find_recipe, recipe_files
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.schema import Gpu
from nanbench.bench.data.loading import on_device
from nanbench.bench.data.made_up import MADE_UP_TASK, noise_batch
from nanbench.bench.models.building import build_model, place_model
from nanbench.bench.models.system import Step
from nanbench.bench.report.gpu_checks import Check
from nanbench.bench.runtime.devices import enough_memory, precisions_of, set_gpu_arithmetic
from nanbench.bench.training.update import Updater, forward_context
from nanbench.errors import InputError
from nanbench.precision.policy import arithmetic, dtype_of

_CPU = torch.device("cpu")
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
    "recurrent layer": lambda x: _recurrent(x),
}
_SUMMING_LAYERS: dict[str, Callable[[Tensor], Tensor]] = {
    "layer norm": lambda weight: F.layer_norm(weight.new_ones(10_000, 2), (2,), weight.detach(), weight),
    "embedding": lambda weight: F.embedding(torch.zeros(10_000, dtype=torch.long, device=weight.device), weight[None]),
}


def _recurrent(x: Tensor) -> Tensor:
    layer = torch.nn.GRU(x.shape[1], 8, device=x.device)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    return layer(x.float())[0]


def checks(device: torch.device) -> Iterator[Check]:
    set_gpu_arithmetic(Gpu(), device)
    precisions = precisions_of(device)
    for precision in precisions[1:]:
        for name, probe in _PROBES.items():
            yield _compared(f"{name} in {precision}", partial(_probed, probe, precision), device)
        for name, layer in _SUMMING_LAYERS.items():
            yield _compared(
                f"10,000 gradients into the {name} in {precision}", partial(_summed, layer, precision), device
            )
        yield _short_embedding(precision, device)
        yield _compared(f"a shared weight's gradients in {precision}", partial(_shared, precision), device)
    yield Check(name="fp32 products", found=_product_precision(device), expected="every bit is kept")
    yield Check(name="running out of memory", found=_out_of_memory(device), expected="a clear error")
    for recipe, variant, precision in product(runnable_recipes(), ("reported", "fixed"), precisions):
        spec = RunSpec.of(recipe, variant, precision, overrides={"scaler.initial": 4})
        yield _compared(f"{recipe} {variant} in {precision}", partial(_outcome, spec), device)


def runnable_recipes() -> list[str]:
    """A bare node may lack ESPnet, and cannot download a checkpoint."""
    left_out = ["finetune", *([] if find_spec("espnet2") else ["espnet"])]
    return [name for name in recipe_files() if find_recipe(name)[1].settings.get("system") not in left_out]


def _compared(name: str, measure: Callable[[torch.device], str], device: torch.device) -> Check:
    return Check(name=name, found=measure(device), expected=measure(_CPU))


def _summed(layer: Callable[[Tensor], Tensor], precision: str, device: torch.device) -> str:
    weight = torch.ones(2, dtype=dtype_of(precision), device=device, requires_grad=True)
    with arithmetic(precision, whole_model=True, device=device):
        output = layer(weight)
    return f"{float(torch.autograd.grad(output, weight, torch.ones_like(output))[0][0]):g}"


def _short_embedding(precision: str, device: torch.device) -> Check:
    """Up to 3,072 indices, CUDA adds each group of 32 into the half result. The emulation rounds only once."""
    dtype = dtype_of(precision)
    gradient = 1 + 2**-7
    weight = torch.ones(1, 1, dtype=dtype, device=device, requires_grad=True)
    with arithmetic(precision, whole_model=True, device=device):
        output = F.embedding(torch.zeros(3072, dtype=torch.long, device=device), weight)
    found = float(torch.autograd.grad(output, weight, torch.full_like(output, gradient))[0])
    group = 32 if device.type == "cuda" else 3072
    expected = sum(torch.tensor(group * gradient, dtype=dtype) for _ in range(3072 // group))
    name = f"3,072 gradients into the embedding in {precision}, in groups of {group}"
    return Check(name=name, found=f"{found:g}", expected=f"{float(expected):g}")


def _shared(precision: str, device: torch.device) -> str:
    """The two gradients differ by more than either half dtype can add."""
    weight = torch.ones(1, 1, device=device, requires_grad=True)
    with arithmetic(precision, whole_model=False, device=device):
        output = torch.cat([F.linear(torch.full((1, 1), size, device=device), weight) for size in (4096.0, 1.0)]).sum()
    return f"{float(torch.autograd.grad(output, weight)[0]):g}"


def _probed(probe: Callable[[Tensor], Tensor], precision: str, device: torch.device) -> str:
    with arithmetic(precision, whole_model=False, device=device):
        result = probe(torch.ones(16, 1, device=device) @ torch.ones(1, 16, device=device))
    return f"{str(result.dtype).removeprefix('torch.')}, {float(result.detach().flatten()[0]):.3g}"


def _product_precision(device: torch.device) -> str:
    """TF32 has 10 bits after the point, and would round this to 1."""
    values = torch.full((256, 256), 1 + 2**-20, device=device)
    if torch.equal(values @ torch.eye(256, device=device), values):
        return "every bit is kept"
    return "bits are lost"


def _out_of_memory(device: torch.device) -> str:
    try:
        with enough_memory(""):
            torch.empty(2**50, device=device)
    except InputError:
        return "a clear error"
    return "no error"


def _outcome(spec: RunSpec, device: torch.device) -> str:
    """Says how an update in each stage ends, and evaluation too.

    Dropout differs between devices, so the values would too.
    """
    model = place_model(spec, build_model(spec, MADE_UP_TASK), device)
    # As long as a GRID clip, at which length AVEC's mask hides a whole row.
    updater = Updater(spec, model, device)
    batch = on_device(noise_batch(47_648, 40_000, tokens=8, seed=0), device)
    for pretraining in (True, False) if spec.config.pretraining else (False,):
        if updater.update([batch], Step(pretraining, 0.9), 1e-5, 0).failure:
            return "not finite"
    with torch.no_grad(), forward_context(spec, device):
        if model.eval().held_out_loss(batch).total.isfinite():
            return "finite"
        return "not finite in evaluation"
