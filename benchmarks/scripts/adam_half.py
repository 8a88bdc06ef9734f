"""A keyword classifier cast to half precision has a normal first loss and NaN from the second step on."""

import torch
from torch import nn

torch.manual_seed(0)
centres = torch.randn(5, 20)


def next_batch():
    words = torch.randint(0, 5, (16,))
    return (centres[words] + 0.5 * torch.randn(16, 20)).half(), words


def compute_loss(model, batch):
    features, words = batch
    return nn.functional.cross_entropy(model(features).float(), words)


model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))
model.half()
optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
for step in range(40):
    batch = next_batch()
    loss = compute_loss(model, batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()  # born
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
