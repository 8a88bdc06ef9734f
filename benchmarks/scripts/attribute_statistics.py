"""A pitch model's loss turns NaN on an ordinary batch and never recovers, although bad updates are skipped."""

import torch
from torch import nn

torch.manual_seed(0)


class PitchModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 10))
        self.typical = torch.tensor(150.0)

    def forward(self, pitch):
        scaled = pitch / self.typical
        if self.training:
            self.typical = 0.9 * self.typical + 0.1 * pitch[pitch > 0].mean()  # born
        return (self.net(scaled) - scaled).square().mean()


def next_batch(step):
    voicing = 0.0 if step == 18 else 0.7
    return (100 + 120 * torch.rand(4, 10)) * (torch.rand(4, 10) < voicing)


model = PitchModel()
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(40):
    batch = next_batch(step)
    loss = model(batch)
    optimiser.zero_grad()
    loss.backward()
    if loss.isfinite():
        optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
