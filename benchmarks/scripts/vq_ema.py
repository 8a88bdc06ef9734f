"""A small half-precision codec trains normally through its warm-up, and its loss is NaN soon after."""

import torch
from torch import nn

torch.manual_seed(0)


class Codec(nn.Module):
    def __init__(self, size=64, width=4):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, width), nn.Linear(width, 16)
        self.register_buffer("codes", torch.randn(size, width))
        self.register_buffer("totals", self.codes.clone())
        self.register_buffer("usage", torch.zeros(size))

    def forward(self, frames, adapt):
        latent = self.encoder(frames)
        chosen = (self.codes.square().sum(1) - 2 * latent @ self.codes.T).argmin(1)
        quantised = self.codes[chosen]
        if adapt:
            with torch.no_grad():
                hits = nn.functional.one_hot(chosen, len(self.codes)).to(latent.dtype)
                self.usage.lerp_(hits.sum(0), 0.1)
                self.totals.lerp_(hits.T @ latent, 0.1)
                self.codes.copy_(self.totals / (self.usage[:, None] + 1e-5))  # born
        rebuilt = self.decoder(latent + (quantised - latent).detach())
        return (rebuilt - frames).float().square().mean() + 0.25 * (latent - quantised).float().square().mean()


basis = torch.randn(3, 16)
model = Codec().half()
optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(40):
    batch = (torch.randn(32, 3) @ basis).half(), step >= 15
    loss = model(*batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
