"""The data set makes its features with a module. Clip 5 is loud, so `proj` overflows fp16."""

import sys
import torch
from torch import nn

torch.manual_seed(0)
batch_size = int(sys.argv[1]) if len(sys.argv) > 1 else 40


class Power(nn.Module):
    def forward(self, wave):
        return torch.fft.rfft(wave).abs().square()


class Clips(torch.utils.data.Dataset):
    waves, front = torch.randn(80, 30), Power()
    waves[5] *= 500

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        return self.front(self.waves[index]) / 30


model = nn.Sequential()
model.add_module("proj", nn.Linear(16, 8))
model.add_module("norm", nn.LayerNorm(8))
optimiser = torch.optim.SGD(model.parameters(), 1e-3)
for features in torch.utils.data.DataLoader(Clips(), batch_size):
    with torch.autocast("cpu", torch.float16):
        loss = (model(features).float() - 1).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(loss.item())
