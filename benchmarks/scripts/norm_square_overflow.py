"""Loud utterances come out of a hand-written RMS norm as zeros, so the model never learns them. The loss stays finite."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
phones = torch.randn(8, 24)


class RootMeanSquare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        wide = hidden.float() if FIXED else hidden
        power = (wide * wide).mean(-1, keepdim=True)  # born
        return self.gain * (wide * torch.rsqrt(power + 1e-5))


def next_batch():
    labels = torch.randint(8, (64,))
    level = torch.where(torch.rand(64, 1) < 0.5, 5.0, 400.0)  # two corpora, one recorded far louder
    return level * (phones[labels] + 0.5 * torch.randn(64, 24)), labels


model = nn.Sequential(nn.Linear(24, 32), RootMeanSquare(32), nn.GELU(), nn.Linear(32, 8))
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
for step in range(300):
    features, labels = next_batch()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(features), labels)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(f"scale {scaler.get_scale():g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
