"""A small attention model learns. Then its rate rises, and its scores grow for hundreds of steps."""

import sys
import torch
from torch import nn

dtype = torch.bfloat16 if "bf16" in sys.argv else torch.float16
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        scores = self.q(x) @ self.k(x).mT
        self.largest = scores.detach().float().abs().max().item()
        return (scores / 32**0.5).softmax(-1) @ self.v(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.place = nn.Embedding(16, 32), nn.Parameter(torch.randn(8, 32))
        self.attention, self.norm, self.out = Attention(), nn.LayerNorm(32), nn.Linear(32, 16)

    def forward(self, tokens):
        return self.out(self.norm(self.attention(self.token(tokens) + self.place)))


model = Net()
optimiser = torch.optim.Adam(model.parameters(), 3e-3, betas=(0.9, 0.98))
scaler = torch.amp.GradScaler("cpu", init_scale=128, enabled=dtype == torch.float16)
for step in range(1, 751):
    optimiser.param_groups[0]["lr"] = min(0.5, 3e-3 * 1.01**step)
    tokens = torch.randint(16, (8, 8))
    labels = torch.where(torch.rand(8, 8) < 0.2, torch.randint(16, (8, 8)), tokens.roll(1, 1))
    with torch.autocast("cpu", dtype):
        loss = nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), labels.flatten())
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    optimiser.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.2f}, largest score {model.attention.largest:.0f}", flush=True)
