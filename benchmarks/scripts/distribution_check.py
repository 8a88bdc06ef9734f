"""A prosody encoder trains for a while, then stops with a ValueError from torch.distributions."""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

torch.manual_seed(0)


class Prosody(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduce = nn.Conv1d(8, 16, 16, stride=16)
        self.norm = nn.BatchNorm1d(16, track_running_stats=False)
        self.posterior, self.decode = nn.Linear(16, 8), nn.Linear(4, 8)

    def forward(self, mel, frames):
        hidden, kept = self.reduce(mel).tanh(), frames // 16
        mask = torch.arange(hidden.size(2)) < kept[:, None]
        summary = (hidden * mask[:, None]).sum(2) / kept[:, None]  # born
        centre, spread = self.posterior(self.norm(summary)).chunk(2, 1)
        posterior = Normal(centre, nn.functional.softplus(spread) + 1e-3)
        error = (self.decode(posterior.rsample()) - mel.mean(2)).square().mean()
        return error + 0.01 * kl_divergence(posterior, Normal(0.0, 1.0)).mean()


mels = torch.randn(240, 8, 1) + 0.1 * torch.randn(240, 8, 64)
lengths = torch.randint(20, 65, (240,))
lengths[163] = 11
model = Prosody()
optimiser = torch.optim.Adam(model.parameters(), 1e-2)
try:
    for step, batch in enumerate(zip(mels.split(8), lengths.split(8))):
        loss = model(*batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
finally:
    print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
