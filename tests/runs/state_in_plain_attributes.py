"""One clip holds a NaN, and the normaliser keeps its running mean in a plain attribute."""

import sys
import torch
from torch import nn

torch.manual_seed(0)


class Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        if "buffer" in sys.argv:
            self.register_buffer("mean", torch.zeros(8))
        else:
            self.mean = torch.zeros(8)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x - self.mean


model = nn.Sequential(Normalise(), nn.Linear(8, 8))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 9):
    x = torch.randn(4, 8)
    if step == 3:
        x[1, 0] = torch.nan
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x).float().square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
print("last loss", loss.item())
