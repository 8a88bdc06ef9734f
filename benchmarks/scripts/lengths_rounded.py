"""A recogniser cast to bf16 trains on short utterances, then raises on a long one: its subsampled length is off by one."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
phones = torch.randn(6, 8)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample, self.classify = nn.Conv1d(8, 16, 2, stride=2), nn.Linear(16, 6)

    def forward(self, features, lengths):
        hidden = self.subsample(features.mT).mT.relu()
        if FIXED:
            lengths = torch.floor_divide(lengths, 2)
        else:
            lengths = torch.floor(lengths.to(hidden.dtype) / 2).long()  # born
        return self.classify(hidden).float().log_softmax(-1), lengths


model = Recogniser().to(torch.bfloat16)
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(80):
    frames = 60 + 7 * step  # sorted by length in the first epoch
    text = torch.randint(1, 6, (4, 10))
    features = phones[text[:, torch.arange(frames) * 10 // frames]] + 0.3 * torch.randn(4, frames, 8)
    scores, lengths = model(features.bfloat16(), torch.full((4,), frames))
    loss = nn.functional.ctc_loss(scores.transpose(0, 1), text, lengths, torch.full((4,), 10))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
