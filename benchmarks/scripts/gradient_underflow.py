"""With mixed precision switched on, the loss of a mask estimator stays where it began. Nothing is NaN."""

import torch
from torch import nn

torch.manual_seed(0)
wanted = torch.rand(32).round()


def next_batch():
    features = torch.randn(8, 32, 32)
    magnitude = 0.005 * torch.rand(8, 32, 32)
    return features, magnitude, magnitude * wanted


def compute_loss(model, batch):
    features, magnitude, clean = batch
    return nn.functional.mse_loss(model(features).float() * magnitude, clean)  # born


model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Sigmoid())
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(60):
    batch = next_batch()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute_loss(model, batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
