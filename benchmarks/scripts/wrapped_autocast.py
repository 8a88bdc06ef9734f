"""A language classifier prepared by a training library gives NaN losses once the longer recordings begin."""

import torch
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.norm, self.head = nn.Linear(10, 6), nn.LayerNorm(36), nn.Linear(36, 3)

    def forward(self, features):
        hidden = self.frames(features)
        moments = hidden.transpose(1, 2) @ hidden  # born
        return self.head(self.norm(moments.flatten(1) / features.size(1)))


def prepare(model, dtype):
    inner = torch.autocast("cpu", dtype=dtype)(model.forward)
    model.forward = lambda *inputs: inner(*inputs).float()
    return model


centres = 10 * torch.randn(3, 1, 10)
model = prepare(Classifier(), torch.float16)
optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for step in range(40):
    languages = torch.randint(0, 3, (4,))
    batch = centres[languages] + 5 * torch.randn(4, 50 if step < 20 else 1500, 10), languages
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
