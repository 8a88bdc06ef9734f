"""A Conformer's content scores and position scores each fit fp16. Late in training their sum does not."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
units, voice = torch.randn(10, 64), torch.randn(64)
positions = 8 * (torch.sin(torch.arange(12)[:, None] * 0.3 ** torch.linspace(0, 6, 64)) + voice)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.place = (nn.Linear(64, 64) for _ in range(4))
        self.norm, self.out = nn.LayerNorm(64), nn.Linear(64, 10)

    def forward(self, hidden):
        query = self.query(hidden) / (8 if FIXED else 1)
        content, place = query @ self.key(hidden).transpose(1, 2), query @ self.place(positions).T
        scores = (content + place) / (1 if FIXED else 8)  # born
        return self.out(self.norm(hidden + scores.softmax(-1) @ self.value(hidden)))


model = Layer()
optimiser = torch.optim.Adam(model.parameters(), lr=1.2e-2)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, (step + 1) / 300))
scaler, history = torch.amp.GradScaler("cpu", init_scale=1024.0), []
for step in range(450):
    labels = torch.randint(10, (8, 1)).expand(8, 12)
    hidden = 8 * ((units[labels] + torch.randn(8, 12, 64)) * (torch.rand(8, 12, 1) > 0.5) + voice)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(hidden).flatten(0, 1), labels.flatten())
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    warm_up.step()
    history.append(loss.item())
print(f"scale {scaler.get_scale():g}")
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
