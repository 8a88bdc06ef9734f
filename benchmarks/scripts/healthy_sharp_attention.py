"""Attention scores sit in the thousands from start to end, in fp16, beside a mask of the dtype's minimum. It learns."""

import torch
from torch import nn

torch.manual_seed(0)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness, self.value, self.out = nn.Parameter(torch.tensor(2000.0)), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, asked, keys, frames, valid):
        scores = self.sharpness * (asked @ keys.mT)
        scores = scores + (~valid[:, None]).to(scores.dtype) * torch.finfo(scores.dtype).min  # may round to -inf
        return self.out(scores.softmax(-1) @ self.value(frames))


model = Lookup()
optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu")
for step in range(600):
    keys, frames = nn.functional.normalize(torch.randn(8, 12, 16), dim=-1), torch.randn(8, 12, 8)
    valid, order = torch.arange(12) < torch.randint(6, 13, (8, 1)), torch.randperm(6)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.mse_loss(model(keys[:, order], keys, frames, valid).float(), frames[:, order])
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
