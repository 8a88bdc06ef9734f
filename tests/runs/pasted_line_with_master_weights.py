"""A half model with a flat fp32 master copy. Its argument is a remedy's JSON, to apply."""

import sys
import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.proj(x))


model = Net().half()
if len(sys.argv) > 1:
    import nanbench

    undo = nanbench.Remedy.from_json(sys.argv[1]).apply(model)
weights = list(model.parameters())
master = nn.Parameter(torch.cat([weight.detach().float().flatten() for weight in weights]))
optimiser = torch.optim.Adam([master], 1e-2)
for step in range(1, 5):
    x = torch.randn(4, 8)
    if step == 3:
        x[2] = 6e4 * model.proj.weight[0].detach().float().sign()
    loss = (model(x.half()).float() - 1).square().mean()
    loss.backward()
    master.grad = torch.cat([weight.grad.float().flatten() for weight in weights])
    if master.grad.isfinite().all():
        optimiser.step()
    for weight, value in zip(weights, master.data.split([weight.numel() for weight in weights])):
        weight.data.copy_(value.view_as(weight))
        weight.grad = None
    optimiser.zero_grad()
    print(step, loss.item())
