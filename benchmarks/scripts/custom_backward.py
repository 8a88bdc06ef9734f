"""The loss of a spiking keyword spotter stays finite and keeps falling, yet it ends with NaN weights."""

import torch
from torch import nn

torch.manual_seed(0)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, upstream):
        decay = torch.exp(-20 * ctx.saved_tensors[0])  # born
        return upstream * 20 * (decay / (1 + decay) / (1 + decay))


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapses, self.readout = nn.Linear(12, 24), nn.Linear(24, 4)

    def forward(self, features):
        return self.readout(Spike.apply(self.synapses(features) - 0.5))


centres = torch.randn(4, 12)
model = Spotter()
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(80):
    words = torch.randint(0, 4, (32,))
    batch = centres[words] + 0.7 * torch.randn(32, 12), words
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
