"""An encoder trains well for hundreds of updates while its attention scores climb; then more and more batches give NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
WIDTH = 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(8, WIDTH), nn.Linear(8, WIDTH), nn.Linear(8, 8)

    def forward(self, frames):
        query, key = self.query(frames), self.key(frames)
        if FIXED:
            scores = (query / WIDTH**0.5) @ key.mT
        else:
            scores = query @ key.mT / WIDTH**0.5  # born
        self.peak = scores.detach().abs().max()
        return scores.float().softmax(-1) @ self.value(frames)


def next_batch():
    frames = torch.randn(16, 6, 8)
    frames[..., 0] *= 6  # log energy; every frame should report the loudest frame of its clip
    loudest = frames[torch.arange(16), frames[..., 0].argmax(1)]
    return frames, loudest[:, None].expand_as(frames)


model = Attention()
optimiser = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.9, 0.98))
scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
for step in range(900):
    frames, target = next_batch()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.l1_loss(model(frames).float(), target)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    if step % 100 == 99:
        print(f"step {step + 1} loss {loss.item():.4g} peak score {model.peak.item():.4g} scale {scaler.get_scale():g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
