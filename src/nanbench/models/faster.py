"""Cheaper kernels for a model that was written elsewhere. Its weights and its function stay as they were."""

import torch
from torch import nn

from nanbench.models.dropout import Dropout


def use_faster_kernels(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
        elif type(module) is nn.Conv2d:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
