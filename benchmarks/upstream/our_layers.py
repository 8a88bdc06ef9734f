"""Our side of each case in `probing`, built from the recipes' own `reported` settings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.attention import padding_mask
from nanbench.bench.models.building import build_model
from nanbench.bench.models.system import Task
from nanbench.bench.models.systems.avec import Frames
from nanbench.bench.models.systems.mirgan import Streams
from upstream.probing import CASES, HEADS, INNER, KERNEL, WIDTH, Layer, Values, drawn, lengths_of

VOCABULARY = 7
_TRANSFORMER = {"width": WIDTH, "heads": HEADS, "inner": INNER, "position_kernel": 4, "position_groups": 2}
_SETTINGS = {
    "avec_ao": {
        "heads": HEADS,
        "kernel": KERNEL,
        "sound": {"widths": [WIDTH, 24], "blocks": [2, 1], "strides": [2], "intermediate": [2]},
    },
    "w2v2_conformer": {"width": WIDTH, "heads": HEADS, "inner": INNER, "kernel": KERNEL, "blocks": 2},
    "speech2c": _TRANSFORMER | {"encoder_layers": 2, "encoder_reach": 160, "decoder_reach": 2},
    "voicebox": {
        "width": WIDTH,
        "heads": HEADS,
        "inner": 42,
        "layers": 2,
        "time_width": 8,
        "registers": 4,
        "skips": True,
    },
    "mirgan": _TRANSFORMER | {"adversary.widths": [WIDTH // 4, WIDTH // 16]},
}


def _avec(model: Any, x: Tensor) -> list[Tensor]:
    frames, heads = model.streams["sound"][1](Frames(x, lengths_of(x)))
    return [frames.values, heads[0].values]


def _speech2c_decoder(model: Any, x: Tensor, memory: Tensor) -> list[Tensor]:
    places = torch.arange(x.shape[1])
    padding = padding_mask(lengths_of(memory), memory.shape[1])
    return [model.decoder.layers[0](x, places > places[:, None], memory, padding)]


def _mirgan_encoders(model: Any, x: Tensor, sound: Tensor, video: Tensor) -> list[Tensor]:
    streams = model.refine(x, sound, video)
    return [*streams, model.encoder(sum(streams), lengths_of(x))]


def _mirgan_losses(model: Any, x: Tensor, sound: Tensor, video: Tensor) -> list[Tensor]:
    streams = Streams(sound, video, x)
    return [model.discriminator_loss(streams), model.generator_loss(streams)]


_RUN: dict[str, Callable[..., list[Tensor]]] = {
    "avec": _avec,
    "avec-padded-patch": _avec,
    "conformer": lambda model, x: [model.encode(x, lengths_of(x))],
    "speech2c-encoder": lambda model, x: [model.encoder(x, lengths_of(x))],
    "speech2c-decoder": _speech2c_decoder,
    "voicebox": lambda model, x, times: [model.transformer(x, times, lengths_of(x))],
    "mirgan-encoders": _mirgan_encoders,
    "mirgan-losses": _mirgan_losses,
}


class _Part(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, **inputs: Tensor) -> Tensor:
        return torch.cat([each.float().flatten() for each in self.run(self.model, **inputs)])


def our_layer(name: str, variant: str = "reported") -> tuple[Layer, dict[str, list[int]]]:
    """Also the shapes of the weights that it uses."""
    case = CASES[name]
    settings = _SETTINGS[case.recipe] | ({} if case.recipe == "voicebox" else {"dropout": 0})
    model = build_model(
        RunSpec.of(case.recipe, variant, size="quick", overrides={"model": settings}), Task(VOCABULARY, 5)
    )
    part = _Part(model, _RUN[name])
    part(**{key: drawn(key, shape) for key, shape in case.inputs.items()}).sum().backward()
    shapes = {key: list(weight.shape) for key, weight in model.named_parameters() if weight.grad is not None}

    def layer(values: Values) -> Tensor:
        weights = {f"model.{key}": values[key] for key in shapes}
        inputs = {key: values[key] for key in case.inputs}
        return torch.func.functional_call(part.to(values["x"].dtype), weights, kwargs=inputs)

    return layer, shapes
