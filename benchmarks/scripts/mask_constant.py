"""A mixed-precision run trains for some steps and then stops with a RuntimeError about a conversion."""

import torch
from torch import nn

torch.manual_seed(0)


class AttentivePool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.head = nn.Linear(10, 1), nn.Linear(10, 3)

    def forward(self, features, lengths):
        scores = self.score(features)[..., 0]
        if lengths.min() < features.size(1):
            scores = scores.masked_fill(torch.arange(features.size(1)) >= lengths[:, None], -1e9)  # born
        return self.head((scores.softmax(1)[..., None] * features).sum(1))


centres = torch.randn(3, 1, 10)
model = AttentivePool()
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
try:
    for step in range(40):
        words = torch.randint(0, 3, (8,))
        batch = centres[words] + torch.randn(8, 20, 10), torch.randint(20 if step < 15 else 8, 21, (8,)), words
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(*batch[:2]), batch[2])
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
finally:
    print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
