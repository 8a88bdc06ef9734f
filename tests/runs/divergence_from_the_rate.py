"""The learning rate is too high, and the loss blows up. With the argument 0.02 it trains."""

import sys
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
optimiser = torch.optim.SGD(model.parameters(), float(sys.argv[1]) if len(sys.argv) > 1 else 2.0, momentum=0.9)
for step in range(1, 9):
    x = torch.randn(16, 8) * 2
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.mse_loss(model(x).float(), x)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    print(step, f"{loss.item():.3g}", flush=True)
