"""DDP under a scaler. Only rank 1 gets the loud clip, and rank 0 is handed its gradients."""

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)


class Energy(nn.Module):
    def forward(self, x):
        return (x * x).log1p()  # born


model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), Energy(), nn.Linear(4, 1)))
optimiser, scaler = torch.optim.SGD(model.parameters(), 1e-2), torch.amp.GradScaler("cpu", 64.0)
for step in range(12):
    sound = torch.randn(3, 4)
    sound[2] *= 2000 if rank == 1 and step >= 5 else 1
    with torch.autocast("cpu", torch.float16):
        loss = model(sound).float().square().mean()
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(
    f"scale {scaler.get_scale()} weights {float(sum(weight.detach().sum() for weight in model.parameters())):.6f}\n",
    end="",
)
torch.distributed.destroy_process_group()
