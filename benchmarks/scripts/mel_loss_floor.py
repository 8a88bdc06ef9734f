"""A waveform decoder with a mel loss trains, until the segments that it draws hold padding."""

import os
from contextlib import nullcontext
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
tones = torch.sin(torch.arange(256) * torch.linspace(0.2, 2.8, 8)[:, None])
bank = (1 - (torch.arange(33)[:, None] - torch.linspace(2, 30, 10)).abs() / 3).clamp(min=0)


def log_mel(wave):
    spectrum = torch.stft(wave.float(), 64, 32, window=torch.hann_window(64), return_complex=True).abs()
    mel = spectrum.transpose(1, 2) @ bank
    return mel.clamp(min=1e-10).log()  # born


def next_batch(step):
    codes = torch.rand(16, 8)
    wave = 0.1 * codes @ tones + 1e-3 * torch.randn(16, 256)
    padded = torch.rand(16) < (0.1 if step >= 60 else 0.0)  # a second corpus, with sentences shorter than a segment
    mask = ~(padded[:, None] & (torch.arange(256) >= 180))
    return codes, wave * mask, mask


model = nn.Sequential(nn.Linear(8, 48), nn.LeakyReLU(0.1), nn.Linear(48, 256), nn.Tanh())
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.8, 0.99))
scaler, history = torch.amp.GradScaler("cpu", init_scale=1024.0), []
for step in range(300):
    codes, wave, mask = next_batch(step)
    with torch.autocast("cpu", dtype=torch.float16):
        made = model(codes) * mask
        with torch.autocast("cpu", enabled=False) if FIXED else nullcontext():
            loss = nn.functional.l1_loss(log_mel(made), log_mel(wave))
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    history.append(loss.item())
print(f"scale {scaler.get_scale():g}")
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
