"""A speaker model seems to train well with mixed precision, but its embeddings are NaN in evaluation."""

import os
from contextlib import nullcontext
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
times = torch.arange(1024)
bank = (1 - (torch.arange(129)[:, None] - torch.linspace(6, 120, 16)).abs() / 8).clamp(min=0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.norm, self.out = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)

    def forward(self, wave):
        with torch.no_grad(), torch.autocast("cpu", enabled=False) if FIXED else nullcontext():
            power = torch.stft(wave, 256, 128, window=torch.hamming_window(256), return_complex=True).abs().square()
            mel = power.transpose(1, 2) @ bank  # born
            features = (mel + 1e-6).log()
            features = features - features.mean(-1, keepdim=True)
        return self.out(self.norm(self.frames(features).relu().transpose(1, 2)).mean(-1))


def next_batch(augment):
    speakers = torch.randint(8, (16,))
    wave = 0.3 * torch.sin(times * (0.3 + 0.3 * speakers[:, None])) + 0.6 * torch.randn(16, 1024)
    if augment:  # now and then a room's resonance makes a clip far louder
        wave = wave * torch.where(torch.rand(16, 1) < 0.002, 14.0, 1.0)
    return wave, speakers


model = Encoder()
optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cpu")
for step in range(250):
    wave, speakers = next_batch(True)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(wave), speakers)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
model.eval()
with torch.no_grad():
    wave, speakers = next_batch(False)
    held_out = nn.functional.cross_entropy(model(wave), speakers)
print(f"scale {scaler.get_scale():g} train {loss.item():.4g}")
print(f"final loss {held_out.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
