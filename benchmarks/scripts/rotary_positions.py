"""A model cast to bf16 learns to look one frame back on short clips, but not on long ones. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)


class Rotary(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("rates", 100.0 ** -torch.linspace(0, 1, width // 2))

    def forward(self, hidden, start):
        rates = self.rates.float() if FIXED else self.rates
        places = torch.arange(start, start + hidden.shape[1]).to(rates.dtype)  # born
        angles = places[:, None] * rates
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        left, right = hidden.chunk(2, -1)
        return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.rotary = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(8, 8), Rotary(16)

    def forward(self, frames, start):
        scores = self.rotary(self.query(frames), start) @ self.rotary(self.key(frames), start).mT / 4
        return scores.softmax(-1) @ self.value(frames)


model = Attention().to(torch.bfloat16)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for step in range(400):
    # The curriculum moves from the first frames of a recording to chunks deep inside it.
    start = 0 if step < 150 else int(torch.randint(1000, 3000, ()))
    frames = torch.randn(16, 24, 8).bfloat16()
    loss = nn.functional.mse_loss(model(frames, start)[:, 1:].float(), frames[:, :-1].float())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 49:
        print(f"step {step + 1} loss {loss.item():.4g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
