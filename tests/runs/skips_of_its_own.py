"""fairseq's shape: a criterion calls the model, and the loop scales, skips and clears the gradients itself."""

import torch
from torch import nn

torch.manual_seed(0)


class Magnitude(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Linear(8, 8, bias=False)

    def forward(self, sound):
        return self.filter(sound).square().sum(1).sqrt()  # born


class Criterion(nn.Module):
    def forward(self, model, sample):
        return (model(sample["sound"]).float() - 1).square().mean()


model, criterion, scale = Magnitude().half(), Criterion(), 128.0
master = nn.Parameter(model.filter.weight.detach().float().flatten())
optimiser = torch.optim.Adam([master], 1e-3)
for step in range(1, 41):
    sound = torch.randn(4, 8).half()
    sound[2] *= step < 4
    model.filter.weight.grad = None
    (scale * criterion(model, {"sound": sound})).backward()
    master.grad = model.filter.weight.grad.float().flatten() / scale
    if master.grad.norm().isfinite():
        optimiser.step()
        model.filter.weight.data.copy_(master.data.view(8, 8))
    elif (scale := scale / 2) < 1e-4:
        raise FloatingPointError("Minimum loss scale reached")
