"""Taking away what shifts a row's attention scores alike. Softmax ignores it, but half precision must hold it."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.precision.policy import at_least_fp32
from nanbench.remedies.patching import Forward, modules_named, named
from nanbench.remedies.undo import Undo


def parts_of(model: nn.Module, biases: Sequence[str]) -> list[tuple[Tensor, slice]]:
    found = [re.fullmatch(r"(.*)\[(\d+):(\d+)\]", bias) for bias in biases]
    names = [match[1] if match else bias for match, bias in zip(found, biases, strict=True)]
    parts = [slice(int(match[2]), int(match[3])) if match else slice(None) for match in found]
    return list(
        zip(named("parameter", names, dict(model.named_parameters(remove_duplicate=False))), parts, strict=True)
    )


def drop_biases(model: nn.Module, biases: Sequence[str]) -> list[Undo]:
    """Their gradient is zeroed too: it is only round-off, of which Adam would make full steps."""
    undo: list[Undo] = []
    for bias, part in parts_of(model, biases):
        undo.append(partial(_put, bias, part, bias.detach()[part].clone()))
        _put(bias, part, torch.zeros(()))
        if bias.requires_grad:
            undo.append(bias.register_hook(partial(_without, part)).remove)
    return undo


def _put(bias: Tensor, part: slice, values: Tensor) -> None:
    bias.data[part] = values.to(bias.device)


def _without(part: slice, gradient: Tensor) -> Tensor:
    kept = gradient.clone()
    kept[part] = 0
    return kept


def centred(keys: Tensor, axis: int) -> Tensor:
    exact = at_least_fp32(keys)
    return (exact - exact.mean(axis, keepdim=True)).to(keys.dtype)


class _Centred(Forward):
    """This takes the mean over time from a layer's output."""

    def __init__(self, module: nn.Module, axis: int) -> None:
        super().__init__(module)
        self.axis = axis

    def run(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return centred(self.__wrapped__(*args, **kwargs), self.axis)


def centre(model: nn.Module, names: Sequence[str], axis: int) -> list[Undo]:
    return [_Centred(module, axis).undo for module in modules_named(model, names)]
