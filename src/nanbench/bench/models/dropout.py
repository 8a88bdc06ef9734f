"""Dropout that is cheap on a CPU, where torch's own takes a sixth of a tiny model's update."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """On a CPU it draws its own mask. Elsewhere it is torch's."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return F.dropout(x, self.p, self.training)
        # Each 64-bit draw decides four elements.
        draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        kept = draws.view(torch.int16)[: x.numel()].view(x.shape).ge_(int(self.p * 2**16) - 2**15)
        return x * kept.to(x.dtype).div_(1 - self.p)
