"""With mixed precision and clipping both on, an acoustic model hardly learns; with either alone it does. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
phones = torch.randn(10, 20)

model = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 10))
optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler("cpu")
for step in range(300):
    labels = torch.randint(10, (64,))
    features = phones[labels] + torch.randn(64, 20)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(features), labels)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimiser)
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # born
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
