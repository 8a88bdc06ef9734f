"""A speaker model with an angular margin gets NaN weights just as its loss becomes small."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Verifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 4)
        self.speakers = nn.Parameter(torch.randn(6, 4))

    def forward(self, features, who):
        cosine = F.linear(F.normalize(self.embed(features)), F.normalize(self.speakers)).float()
        angle = torch.acos(cosine)  # born
        return F.cross_entropy(8 * torch.cos(angle + 0.2 * F.one_hot(who, 6)), who)


voices = torch.randn(6, 16)
model = Verifier()
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(100):
    who = torch.randint(0, 6, (16,))
    batch = voices[who] + 0.1 * torch.randn(16, 16), who
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = model(*batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
