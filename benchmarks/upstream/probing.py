"""What is measured of a layer, the same way for ours and for upstream's. It needs only torch and NumPy."""

import fnmatch
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanbench.precision.policy import arithmetic

WIDTH, HEADS, INNER, KERNEL = 16, 2, 64, 5
_STEPS_IN_A_DOUBLING, _MOST_DOUBLINGS = 16, 24

Values = dict[str, Tensor]
Layer = Callable[[Values], Tensor]  # from inputs and weights, under our names, to one flat output


class Case(NamedTuple):
    recipe: str
    about: str
    whole_model: bool
    inputs: dict[str, tuple[int, ...]]
    probes: dict[str, tuple[str, ...]]  # patterns of the values that grow until fp16 fails
    fails_backward: bool = False


_FRAMES, _ODD_FRAMES = (2, 12, WIDTH), (2, 13, WIDTH)
_ATTENTION = {"input": ("x",), "query and key weights": ("*.query.weight", "*.key.weight")}
CASES = {
    "avec": Case("avec_ao", "three blocks and an intermediate CTC", False, {"x": _FRAMES}, _ATTENTION),
    "avec-padded-patch": Case(
        "avec_ao", "the same, with a last patch that is not full", False, {"x": _ODD_FRAMES}, {"input": ("x",)}
    ),
    "conformer": Case("w2v2_conformer", "an encoder of two blocks", True, {"x": _FRAMES}, _ATTENTION),
    "speech2c-encoder": Case("speech2c", "an encoder of two layers", True, {"x": _FRAMES}, _ATTENTION),
    "speech2c-decoder": Case("speech2c", "a decoder layer", True, {"x": (2, 5, WIDTH), "memory": _FRAMES}, _ATTENTION),
    "voicebox": Case(
        "voicebox",
        "two layers, with a skip and the time embedding",
        False,
        {"x": _FRAMES, "times": (2,)},
        {"input": ("x",), "query and key gains": ("*.gains",), "feed-forward weights": ("*.expand.weight",)},
    ),
    "mirgan-encoders": Case(
        "mirgan", "both encoders and the generator", True, dict.fromkeys(("x", "sound", "video"), _FRAMES), _ATTENTION
    ),
    "mirgan-losses": Case(
        "mirgan",
        "the adversarial and mutual-information losses",
        True,
        dict.fromkeys(("x", "sound", "video"), _FRAMES),
        {"discriminator weights": ("discriminator.layers.2.weight",)},
        fails_backward=True,
    ),
}


def lengths_of(x: Tensor) -> Tensor:
    return torch.tensor([x.shape[1], x.shape[1] - 4])


def drawn(name: str, shape: Any) -> Tensor:
    """NumPy's legacy generator gives the same numbers in every version."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.tensor(values, dtype=torch.float32)


def values_of(case: Case, weight_shapes: dict[str, list[int]]) -> Values:
    weights = {name: drawn(name, shape) * WIDTH**-0.5 for name, shape in weight_shapes.items()}
    gains = [name for name in weights if fnmatch.fnmatch(name, "*norm*.weight") or name.endswith(("gain", "gains"))]
    inputs = {name: drawn(name, shape) for name, shape in case.inputs.items()}
    return weights | {name: 1 + weights[name] for name in gains} | inputs


def _passes(layer: Layer, values: Values, precision: str, whole_model: bool) -> tuple[Tensor, Values]:
    dtype = torch.float16 if precision == "fp16" and whole_model else torch.float32
    leaves = {name: value.to(dtype, copy=True).requires_grad_() for name, value in values.items()}
    with arithmetic(precision, whole_model=whole_model, device=torch.device("cpu")):
        output = layer(leaves).float()
    (output * drawn("output", output.shape)).mean().backward()
    return output.detach(), {name: leaf.grad.float() for name, leaf in leaves.items()}


def _first_overflow(case: Case, layer: Layer, values: Values, patterns: tuple[str, ...]) -> float | None:
    """The least factor on those values, from 1 up, at which fp16 gives a non-finite result."""
    grown = [name for pattern in patterns for name in fnmatch.filter(values, pattern)]
    assert grown, patterns

    def fails(step: int) -> bool:
        factor = 2 ** (step / _STEPS_IN_A_DOUBLING)
        scaled = values | {name: values[name] * factor for name in grown}
        output, gradients = _passes(layer, scaled, "fp16", case.whole_model)
        return not all(each.isfinite().all() for each in (gradients.values() if case.fails_backward else [output]))

    coarse = next(filter(fails, range(0, _MOST_DOUBLINGS * _STEPS_IN_A_DOUBLING, _STEPS_IN_A_DOUBLING)), None)
    if coarse is None:
        return None
    step = next(filter(fails, range(max(0, coarse - _STEPS_IN_A_DOUBLING + 1), coarse + 1)))
    return round(2 ** (step / _STEPS_IN_A_DOUBLING), 2)


def measure(case: Case, layer: Layer, values: Values) -> dict[str, Any]:
    output, gradients = _passes(layer, values, "fp32", case.whole_model)
    overflows = {name: _first_overflow(case, layer, values, patterns) for name, patterns in case.probes.items()}
    return {"output": output, "gradients": gradients, "overflows": overflows}


def summary(measured: dict[str, Any]) -> dict[str, Any]:
    """Small enough to keep as a test: each gradient is projected onto one fixed direction."""
    gradients = measured["gradients"].items()
    return {
        "output": [float(f"{value:.6g}") for value in measured["output"][:: len(measured["output"]) // 64 + 1]],
        "gradients": {name: float(f"{(each * drawn(f'to {name}', each.shape)).sum():.6g}") for name, each in gradients},
        "overflows": measured["overflows"],
    }
