"""backward() is called inside autocast, so its products are cast to fp16 too. With `outside` it is not."""

import sys
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
model.add_module("proj", nn.Linear(8, 8))
model.add_module("norm", nn.LayerNorm(8))
optimiser = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(1, 5):
    power = torch.rand(4, 8) * 1e5
    with torch.autocast("cpu", torch.float16):
        loss = (model(power).float() - torch.randn(4, 8)).square().mean()
        if "outside" not in sys.argv:
            loss.backward()
    if "outside" in sys.argv:
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimiser.step()
    optimiser.zero_grad()
    print(step, loss.item(), flush=True)
