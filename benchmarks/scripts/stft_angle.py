"""A filter trained with a phase loss has finite losses up to one batch, and NaN weights after it."""

import torch
from torch import nn

torch.manual_seed(0)
window, room = torch.hann_window(64), torch.tensor([[[0.1, 0.3, 1.0, -0.4, 0.2]]])


def next_batch(step):
    decay = torch.rand(4, 1, 1) * 5
    if step == 20:
        decay[1] = 60.0
    dry = torch.randn(4, 1, 512) * torch.exp(-decay * torch.linspace(0, 1, 512))
    return dry, nn.functional.conv1d(dry, room, padding=2)


def compute_loss(model, batch):
    made, real = (
        torch.stft(wave[:, 0], 64, window=window, return_complex=True) for wave in (model(batch[0]), batch[1])
    )
    phase = made.angle()  # born
    return (made - real).abs().mean() + 0.1 * (1 - torch.cos(phase - real.angle())).mean()


model = nn.Conv1d(1, 1, 5, padding=2, bias=False)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for step in range(40):
    batch = next_batch(step)
    loss = compute_loss(model, batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
