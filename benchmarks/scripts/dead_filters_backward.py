"""A pretrained animal-sound network has a finite loss in fp16, but its gradients are not finite."""

import os
from contextlib import nullcontext
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
calls = torch.rand(6, 24)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Linear(24, 32, bias=False), nn.BatchNorm1d(32), nn.Linear(32, 6)

    def forward(self, power):
        with torch.autocast("cpu", enabled=False) if FIXED else nullcontext():
            hidden = self.norm(self.stem(power))  # born
        return self.head(nn.functional.silu(hidden))


model = Tagger()
with torch.no_grad():  # the checkpoint: weight decay has wiped out some filters, whose gains stayed
    model.stem.weight[:4] *= 1e-9
    model.norm.weight[:4] = 8
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
history = []
for step in range(250):
    labels = torch.randint(6, (64,))
    power = 12000 * (calls[labels] + 0.7 * torch.rand(64, 24))
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(power), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    history.append(loss.item())
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
