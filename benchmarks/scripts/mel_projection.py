"""Under mixed precision a sound classifier gives NaN losses on some batches, and its loss scale keeps falling."""

import torch
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(2048))
        self.register_buffer("bank", (1 - (torch.arange(1025) / 64 - torch.arange(16)[:, None]).abs()).clamp_min(0))
        self.head = nn.Linear(16, 3)

    def forward(self, wave):
        power = torch.stft(wave, 2048, window=self.window, return_complex=True).abs().square()
        mel = self.bank @ power  # born
        return self.head(torch.log(mel.float() + 1e-3).mean(2) / 4)


def next_batch(step):
    notes = torch.randint(0, 3, (4,))
    level = 0.05 + 0.1 * torch.rand(4, 1)
    if step >= 20 and step % 3 == 0:
        level[1] = 0.9
    return level * torch.sin(0.4 * (1 + notes[:, None]) * torch.arange(4096)) + 0.01 * torch.randn(4, 4096), notes


model = Tagger()
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for step in range(40):
    batch = next_batch(step)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
