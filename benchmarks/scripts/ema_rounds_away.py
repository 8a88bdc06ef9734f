"""The training loss of a bf16 denoiser falls, but the averaged copy that is validated and shipped stays untrained."""

import copy
import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
mixing = torch.randn(16, 16) / 4


def next_batch():
    noisy = torch.randn(64, 16)
    return noisy, torch.tanh(noisy @ mixing)


model = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 16)).to(torch.bfloat16)
average = copy.deepcopy(model).requires_grad_(False)
if FIXED:
    average.float()
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1500):
    noisy, clean = next_batch()
    loss = nn.functional.mse_loss(model(noisy.bfloat16()).float(), clean)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    with torch.no_grad():
        for kept, live in zip(average.parameters(), model.parameters()):
            kept.lerp_(live.to(kept.dtype), 1 - 0.999)  # born
        if step % 500 == 499:
            noisy, clean = next_batch()
            valid = nn.functional.mse_loss(average(noisy.to(average[0].weight.dtype)).float(), clean)
            print(f"step {step + 1} loss {loss.item():.4g} averaged model {valid.item():.4g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
