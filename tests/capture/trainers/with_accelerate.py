"""Accelerate in bf16, where a sigmoid rounds to 1 as the model grows sure."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, features):
        sure = self.head(features).sigmoid()
        return -sure.log().mean() - 1e-4 * (1 - sure).log().mean()  # born


accelerator, model = Accelerator(mixed_precision="bf16", cpu=True, gradient_accumulation_steps=2), Model()
loader = DataLoader(1 + 0.1 * torch.randn(400, 4), batch_size=4)
model, optimiser, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch))
        optimiser.step()
        optimiser.zero_grad()
