"""FSDP2. On step 3, rank 1 alone gets a loud row, and `0.0` overflows fp16."""

import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mode = sys.argv[1] if len(sys.argv) > 1 else "fsdp"
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2)))
if mode == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(rank)
for step in range(1, 7):
    x = torch.randn(4, 8)
    if step == 3 and rank == 1 and mode != "fsdp-healthy":
        x[2] *= 1e6
    with torch.autocast("cpu", torch.float16):
        loss = (model(x).float() - 1).square().mean()  # born
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    print(f"rank {rank} step {step} loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
