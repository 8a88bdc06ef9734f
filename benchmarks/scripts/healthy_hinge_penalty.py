"""A codec's hinge critic joins late, often has exactly zero gradient, and pays a lazy gradient penalty through the scaler."""

import torch
from torch import nn

torch.manual_seed(0)
basis = torch.randn(6, 16) / 2

model = nn.ModuleDict(
    {
        "generator": nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(6, 32)), nn.ELU(), nn.Linear(32, 16), nn.Tanh()
        ),
        "critic": nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1)),
    }
)
generator, critic = model["generator"], model["critic"]
generator_optimiser = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.9))
critic_optimiser = torch.optim.Adam(critic.parameters(), 2e-2, betas=(0.5, 0.9))
scaler, idle = torch.amp.GradScaler("cpu"), 0
for step in range(400):
    codes = torch.randn(8, 6)
    wave = torch.tanh(codes @ basis + 1.5)
    with torch.autocast("cpu", dtype=torch.float16):
        fake = generator(codes)
    if step >= 5:
        real = wave.clone().requires_grad_()
        with torch.autocast("cpu", dtype=torch.float16):
            verdict = critic(real).float()
            hinge = (1 - verdict).relu().mean() + (1 + critic(fake.detach()).float()).relu().mean()
        idle += hinge.item() == 0
        if step % 16 == 0:
            (slope,) = torch.autograd.grad(scaler.scale(verdict.sum()), real, create_graph=True)
            hinge = hinge + 0.01 * (slope / scaler.get_scale()).square().sum(-1).mean()
        critic_optimiser.zero_grad()
        scaler.scale(hinge).backward()
        scaler.step(critic_optimiser)
    critic.requires_grad_(False)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = (fake.float() - wave).abs().mean()
        total = loss + 0.01 * (step >= 5) * (1 - critic(fake).float()).relu().mean()
    generator_optimiser.zero_grad()
    scaler.scale(total).backward()
    scaler.step(generator_optimiser)
    critic.requires_grad_(True)
    scaler.update()
print(f"critic idle in {idle} updates, scale {scaler.get_scale():g}")
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
