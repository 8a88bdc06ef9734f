"""The loss is always finite, but after a good start it stops falling while the loss scale sinks towards zero."""

import torch
from torch import nn

torch.manual_seed(0)


class SoftRamp(nn.Module):
    def forward(self, hidden):
        with torch.autocast("cpu", enabled=False):
            curved = torch.log1p(torch.exp(hidden - 1))  # born
            return torch.where(curved.isinf(), hidden - 1, curved) - 0.08 * hidden


def compute_loss(model, batch):
    noisy, velocity = batch
    return nn.functional.mse_loss(model(noisy).float(), velocity)


field = 8 * torch.randn(12, 4)
model = nn.Sequential(nn.Linear(12, 16), SoftRamp(), nn.Linear(16, 4))
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
for step in range(100):
    noisy = torch.randn(128, 12)
    batch = noisy, noisy @ field
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute_loss(model, batch)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
