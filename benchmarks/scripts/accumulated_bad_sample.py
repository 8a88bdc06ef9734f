"""With four micro-batches to an update, training goes well until all the weights suddenly become NaN."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Utterances(Dataset):
    def __init__(self):
        self.pitch = 80 + 200 * torch.rand(320, 12)
        self.pitch[162, 7] = -1.0

    def __len__(self):
        return len(self.pitch)

    def __getitem__(self, index):
        contour = torch.log(self.pitch[index] / 160)  # born
        return contour, self.pitch[index].mean(0, keepdim=True) / 160


model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1))
optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
for index, batch in enumerate(DataLoader(Utterances(), batch_size=4)):
    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    (loss / 4).backward()
    if index % 4 == 3:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
print(f"final loss {loss.item():.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}")
