"""A transformer's training loss falls normally, but its validation loss is NaN every time."""

import torch
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self, frames=10):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 3)
        places = torch.arange(frames)
        self.register_buffer("locality", -0.2 * (1.0 + (places[:, None] - places).abs()))

    def forward(self, features):
        hidden = self.layer(features, src_mask=self.locality)  # born
        return self.head(hidden)


def compute_loss(model, features):
    return nn.functional.cross_entropy(model(features).transpose(1, 2), features[..., :3].argmax(2))


held_out = torch.randn(8, 10, 16)
model = Tagger()
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(3):
    model.train()
    for batch in torch.randn(10, 8, 10, 16):
        loss = compute_loss(model, batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    model.eval()
    with torch.no_grad():
        loss = compute_loss(model, held_out)
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
