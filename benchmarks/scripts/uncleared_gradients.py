"""The loss is finite, yet after one ordinary overflow the scaler skips every update and its scale sinks to nothing."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
filterbank = torch.randn(16, 8)

model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=10)
for step in range(300):
    features = torch.randn(32, 16)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.mse_loss(model(features).float(), features @ filterbank)
    scaler.scale(loss).backward()
    before = scaler.get_scale()
    scaler.step(optimiser)
    scaler.update()
    if FIXED or scaler.get_scale() >= before:  # born: gradients are cleared only after an update that was taken
        optimiser.zero_grad()
    if step % 50 == 49:
        print(f"step {step + 1} loss {loss.item():.4g} scale {scaler.get_scale():g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
