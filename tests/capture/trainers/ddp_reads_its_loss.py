"""Rank 0 gets one NaN clip, and reads its loss before the step, as most loops do to log it."""

import datetime

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=25))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4)))
optimiser, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=4.0)
for step in range(5):
    x = torch.randn(4, 4)
    if step == 2 and dist.get_rank() == 0:
        x[1, 0] = torch.nan
    loss = model(x).square().mean()
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    logged = loss.item()
    scaler.step(optimiser)
    scaler.update()
print("done", flush=True)
dist.destroy_process_group()
