"""Fitting a recursive filter to a recording makes progress at first, and then the loss becomes NaN."""

import torch
from torch import nn

torch.manual_seed(0)


class Resonator(nn.Module):
    def __init__(self, feedback):
        super().__init__()
        self.feedback = nn.Parameter(torch.tensor(feedback))

    def forward(self, wave):
        pole = self.feedback
        outputs = [torch.zeros(len(wave))]
        for sample in wave.unbind(1):
            outputs.append(sample + pole * outputs[-1])  # born
        return torch.stack(outputs[1:], 1)


dry = 0.1 * torch.randn(2, 2400)
wet = Resonator(0.995)(dry).detach()
model = Resonator(0.03)
optimiser = torch.optim.Adam(model.parameters(), lr=0.205)
for step in range(8):
    batch = dry, wet
    loss = nn.functional.l1_loss(model(batch[0]), batch[1])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
