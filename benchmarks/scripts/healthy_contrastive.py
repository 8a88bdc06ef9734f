"""A contrastive speech encoder trains to a low loss."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 12))
        self.codes = nn.Embedding(10, 12)

    def forward(self, features, units):
        logits = 10 * F.normalize(self.encoder(features)) @ F.normalize(self.codes(units)).T
        repeats = (units[:, None] == units) & ~torch.eye(len(units), dtype=torch.bool)
        logits[repeats] = float("-inf")
        return logits


sounds = torch.randn(10, 12)
model = Contrastive()
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(60):
    units = torch.randint(0, 10, (16,))
    batch = sounds[units] + 0.3 * torch.randn(16, 12), units
    loss = F.cross_entropy(model(*batch), torch.arange(16))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
