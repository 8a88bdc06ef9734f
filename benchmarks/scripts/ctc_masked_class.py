"""A CTC recogniser trains well until its second phase begins. One more finite loss follows, and then only NaN."""

import torch
from torch import nn

torch.manual_seed(0)
sounds = torch.randn(8, 12)


def next_batch(step):
    text = torch.randint(1, 7, (6, 4))
    features = sounds[text].repeat_interleave(4, 1) + 0.2 * torch.randn(6, 16, 12)
    return features, text, (torch.arange(8) == 7) & (step >= 20)


def compute_loss(model, batch):
    features, text, retired = batch
    scores = model(features).masked_fill(retired, float("-inf")).log_softmax(2).transpose(0, 1)
    frames, letters = torch.full((len(text),), 16), torch.full((len(text),), 4)
    return nn.functional.ctc_loss(scores, text, frames, letters, zero_infinity=True)  # born


model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 8))
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(40):
    batch = next_batch(step)
    loss = compute_loss(model, batch)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
