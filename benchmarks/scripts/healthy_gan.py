"""A small adversarial vocoder trains with two optimisers and one loss scaler, and its output improves."""

import torch
from torch import nn

torch.manual_seed(0)
basis = torch.randn(6, 16) / 3


def critic_loss(model, batch):
    mel, wave = batch
    fake = model["generator"](mel).detach()
    return (model["critic"](wave).float() - 1).square().mean() + model["critic"](fake).float().square().mean()


def generator_loss(model, batch):
    mel, wave = batch
    fake = model["generator"](mel)
    return (model["critic"](fake).float() - 1).square().mean() + 45 * (fake.float() - wave).abs().mean()


model = nn.ModuleDict(
    {
        "generator": nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.1), nn.Linear(32, 16), nn.Tanh()),
        "critic": nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), nn.LeakyReLU(0.1), nn.Linear(16, 1)
        ),
    }
)
turns = [
    (critic_loss, torch.optim.AdamW(model["critic"].parameters(), 5e-3, betas=(0.8, 0.99))),
    (generator_loss, torch.optim.AdamW(model["generator"].parameters(), 5e-3, betas=(0.8, 0.99))),
]
scaler = torch.amp.GradScaler("cpu")
for step in range(80):
    mel = torch.randn(16, 6)
    batch = mel, torch.tanh(mel @ basis)
    for objective, optimiser in turns:
        with torch.autocast("cpu", dtype=torch.float16):
            loss = objective(model, batch)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
    scaler.update()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
