"""A separator trained with a filter-invariant distortion loss stops partway through with a LinAlgError."""

import torch
from torch import nn

torch.manual_seed(0)


def distortion(estimate, reference, taps=4):
    delayed = nn.functional.pad(reference, (taps - 1, 0)).unfold(1, taps, 1)
    gram = delayed.transpose(1, 2) @ delayed
    response = torch.linalg.solve(gram, delayed.transpose(1, 2) @ estimate[..., None])  # born
    explained = (delayed @ response)[..., 0]
    ratio = ((estimate - explained).square().sum(1) + 1e-4) / (explained.square().sum(1) + 1e-4)
    return 10 * ratio.log10().mean()


def compute_loss(model, batch):
    mixture, voice = batch
    return distortion(model(mixture[:, None])[:, 0], voice)


voices = torch.randn(160, 206).unfold(1, 7, 1).mean(2)
voices[109, :198] = 0
mixtures = voices + 0.3 * torch.randn(160, 200)
model = nn.Conv1d(1, 1, 9, padding=4)
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
try:
    for step, batch in enumerate(zip(mixtures.split(4), voices.split(4))):
        loss = compute_loss(model, batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
finally:
    print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
