"""fairseq's shape on two ranks, with a norm that shares its statistics as SyncBatchNorm does on a GPU."""

import torch
from torch import nn
from torch.distributed import all_reduce, destroy_process_group, get_rank, init_process_group

init_process_group("gloo")
torch.manual_seed(get_rank())


class SharedNorm(nn.Module):
    def forward(self, x):
        all_reduce(total := x.detach().float().mean(0).clamp(-1, 1))
        return x - (total / 2).to(x.dtype)


class Energy(nn.Module):
    def forward(self, x):
        return (x * x).log1p()


class Criterion(nn.Module):
    def forward(self, model, sample):
        return model(sample["sound"]).float().square().mean()


layers = nn.Sequential()
for name, layer in {"front": nn.Linear(4, 4), "norm": SharedNorm(), "energy": Energy()}.items():
    layers.add_module(name, layer)
model, criterion = nn.parallel.DistributedDataParallel(layers.half()), Criterion()
master = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach().float())
optimizer = torch.optim.SGD([master], 1e-3)
for step in range(1, 7):
    sound = torch.randn(3, 4) * (2000 if (step, get_rank()) == (4, 1) else 1)
    (8 * criterion(model, {"sound": sound.half()})).backward()
    master.grad = torch.cat([weight.grad.float().flatten() for weight in model.parameters()]) / 8
    if master.grad.isfinite().all():
        optimizer.step()
    for weight, value in zip(model.parameters(), master.data.split([16, 4]), strict=True):
        weight.data.copy_(value.view_as(weight))
        weight.grad = None
destroy_process_group()
