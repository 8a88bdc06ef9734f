"""A spectrogram predictor learns, then its loss jumps within a few updates and is still above its old level 400 updates later. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
voice = torch.randn(12, 16) / 2


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
        self.mean, self.log_deviation = nn.Linear(32, 16), nn.Linear(32, 1)

    def forward(self, text, mel):
        hidden = self.body(text)
        log_deviation = self.log_deviation(hidden).float().clamp(-7, 7)
        error = self.mean(hidden).float() - mel
        return (error.abs() * torch.exp(-log_deviation) + log_deviation).mean(), error.abs().mean()


texts = torch.randn(700, 32, 12)
mels = torch.tanh(texts @ voice)
mels[300, :16] = -11.5  # a stretch of digital silence, at the floor of the log

model = Decoder()
optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for step, (text, mel) in enumerate(zip(texts, mels)):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss, error = model(text, mel)
    optimiser.zero_grad()
    loss.backward()
    if FIXED:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()  # born
    if step % 100 == 99:
        print(f"step {step + 1} loss {loss.item():.4g} mel error {error.item():.3g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
