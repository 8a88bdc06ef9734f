"""Fine-tuning goes well until time masking is switched on, when the loss becomes NaN at once."""

import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(12, 16), nn.Linear(16, 4)
        self.filler = nn.Parameter(torch.empty(16))  # born

    def forward(self, features, augment):
        hidden = self.project(features)
        if augment:
            hidden = torch.where(torch.rand(*hidden.shape[:2], 1) < 0.1, self.filler, hidden)
        return self.head(hidden.tanh().mean(1))


def compute_loss(model, batch):
    features, words, augment = batch
    return nn.functional.cross_entropy(model(features, augment), words)


centres = torch.randn(4, 12)
model = Encoder()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(40):
    words = torch.randint(0, 4, (8,))
    batch = centres[words, None] + torch.randn(8, 20, 12), words, step >= 15
    loss = compute_loss(model, batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
