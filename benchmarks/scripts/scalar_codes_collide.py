"""A codec with scalar quantisation uses half of its codes in bf16, and the decoder of its tokens is worse. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.table = nn.Linear(4, 4).requires_grad_(False), nn.Embedding(1024, 4)
        self.encoder.weight.copy_(torch.eye(4))
        self.register_buffer("levels", torch.tensor([8, 5, 5, 5]))
        self.register_buffer("places", torch.tensor([1, 8, 40, 200]))
        nn.init.zeros_(self.table.weight)

    def forward(self, frames):
        latent = self.encoder(frames)
        latent = latent.float() if FIXED else latent
        digits = (torch.sigmoid(2 * latent) * (self.levels - 1)).round()
        self.tokens = (digits * self.places).sum(-1).long()  # born
        return self.table(self.tokens)


model = Codec()
optimiser = torch.optim.Adam(model.table.parameters(), lr=3e-2)
history, used = [], set()
for step in range(400):
    frames = 2.4 * torch.rand(512, 4) - 1.2
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = (model(frames) - frames).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    used.update(model.tokens.tolist())
    history.append(loss.item())
print(f"codes used {len(used)}")
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
