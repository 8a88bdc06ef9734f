"""Fine-tuned in pure bf16, the norms' gains stay at exactly 1 and the loss levels off early. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)


def build():
    return nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), nn.GELU(), nn.Linear(32, 32), nn.RMSNorm(32))


new_domain, model = build(), build()
model.load_state_dict(new_domain.state_dict())
with torch.no_grad():
    for norm in new_domain[1], new_domain[4]:
        norm.weight.uniform_(0.7, 1.3)
if not FIXED:
    model.to(torch.bfloat16)
optimiser = torch.optim.AdamW(model.parameters(), lr=5e-4, weight_decay=0.0)
for step in range(800):
    features = torch.randn(64, 16)
    with torch.no_grad():
        target = new_domain(features)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = nn.functional.mse_loss(model(features).float(), target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()  # born
    if step % 200 == 199:
        print(f"step {step + 1} loss {loss.item():.4g} gains still 1: {(model[4].weight == 1).float().mean():.0%}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
