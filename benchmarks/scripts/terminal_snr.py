"""A diffusion vocoder with a rescaled noise schedule learns for a while; then one draw of the timestep makes it NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
harmonics = torch.randn(3, 16)
signal = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0).sqrt()
signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])  # the last step is pure noise
kept = signal.square()


def compute_loss(model, clean, times):
    noise, share = torch.randn_like(clean), kept[times, None]
    noisy = share.sqrt() * clean + (1 - share).sqrt() * noise
    velocity = share.sqrt() * noise - (1 - share).sqrt() * clean
    error = (model(torch.cat([noisy, times[:, None] / 1000], -1)).float() - velocity).square()
    snr = share / (1 - share)
    weight = snr.clamp(max=5) / (snr + 1 if FIXED else snr)  # born
    return (weight * error).mean()


model = nn.Sequential(nn.Linear(17, 64), nn.SiLU(), nn.Linear(64, 16))
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(400):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = compute_loss(model, torch.randn(16, 3) @ harmonics, torch.randint(1000, (16,)))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
