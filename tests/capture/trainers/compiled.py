"""A compiled model and a compiled loss."""

import torch
from torch import nn

torch.manual_seed(0)
model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend="aot_eager", fullgraph=True)


@torch.compile(backend="aot_eager", fullgraph=True)
def signal_to_noise(estimate, clean):
    return -(clean.square().sum(1) / (estimate - clean).square().sum(1)).log().mean()  # born


optimiser = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(8):
    clean = torch.randn(3, 4)
    clean[1] *= step != 4
    optimiser.zero_grad()
    signal_to_noise(model(clean + 0.1 * torch.randn(3, 4)), clean).backward()
    optimiser.step()
