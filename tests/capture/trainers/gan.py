"""Two models and two optimizers. The generator's pass comes before the critic's step, and its fault after."""

import torch
from torch import nn

torch.manual_seed(0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 8, bias=False)

    def forward(self, noise):
        return self.layer(noise).abs().pow(0.3)  # born


generator, critic = Generator(), nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(), nn.Linear(8, 1))
making, judging = (torch.optim.Adam(model.parameters(), 1e-3) for model in (generator, critic))
for step in range(12):
    noise = torch.randn(6, 4)
    noise[4] *= step != 7
    fake = generator(noise)
    judging.zero_grad()
    (critic(fake.detach()).square().mean() + (critic(torch.rand(6, 8)) - 1).square().mean()).backward()
    judging.step()
    making.zero_grad()
    (critic(fake) - 1).square().mean().backward()
    making.step()
