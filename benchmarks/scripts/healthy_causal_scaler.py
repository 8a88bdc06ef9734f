"""A causal unit language model trains to a low loss under mixed precision, after a few skipped updates."""

import torch
from torch import nn

torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(9, 16), nn.Linear(16, 48), nn.Linear(16, 9)
        self.register_buffer("future", torch.full((12, 12), float("-inf")).triu(1))

    def forward(self, units):
        hidden = self.embed(units)
        query, key, value = self.qkv(hidden).chunk(3, 2)
        weights = (query @ key.transpose(1, 2) / 4 + self.future).softmax(2)
        return self.head(hidden + weights @ value)


def compute_loss(model, units):
    return nn.functional.cross_entropy(model(units[:, :-1]).transpose(1, 2), units[:, 1:])


model = Decoder()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=10)
for step in range(80):
    batch = (torch.randint(0, 9, (8, 1)) + 2 * torch.arange(13)) % 9
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute_loss(model, batch)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimiser)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
