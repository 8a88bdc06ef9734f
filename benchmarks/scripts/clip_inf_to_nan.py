"""A mixed-precision run that skips bad updates by hand still ends with NaN weights after one loud batch."""

import torch
from torch import nn

torch.manual_seed(0)
SCALE = 1024.0
mixing = torch.randn(16, 4) / 4


def next_batch(step):
    features = torch.randn(8, 16)
    target = features @ mixing
    if step == 20:
        features[2, 5] = 225.0
    return features, target


def compute_loss(model, batch):
    features, target = batch
    return nn.functional.mse_loss(model(features).float(), target)


model = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 4))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(40):
    batch = next_batch(step)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute_loss(model, batch)
    optimiser.zero_grad()
    (loss * SCALE).backward()
    for weight in model.parameters():
        weight.grad /= SCALE
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # born
    if not any(weight.grad.isinf().any() for weight in model.parameters()):
        optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
