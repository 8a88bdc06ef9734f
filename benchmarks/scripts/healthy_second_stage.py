"""A frozen bf16 encoder gets zero-initialised adapters, dropped at random. Halfway, a heavily weighted mel term joins and the loss jumps for good."""

import torch
from torch import nn

torch.manual_seed(0)
phones, spectra = torch.randn(10, 24), torch.randn(10, 20)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(24, 24).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(24, 4, bias=False), nn.Linear(4, 24, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        if self.training and torch.rand(()) < 0.2:
            return hidden
        return hidden + torch.tanh(self.frozen(hidden) + self.up(self.down(hidden)))


model = nn.ModuleDict(
    {"encoder": nn.Sequential(Adapted(), Adapted(), Adapted()), "text": nn.Linear(24, 10), "mel": nn.Linear(24, 20)}
)
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
history = []
for step in range(600):
    labels = torch.randint(10, (64,))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        hidden = model["encoder"](phones[labels] + 0.7 * torch.randn(64, 24))
        loss = nn.functional.cross_entropy(model["text"](hidden), labels)
        if step >= 250:
            loss = loss + 45 * nn.functional.l1_loss(model["mel"](hidden), spectra[labels] + 0.3 * torch.randn(64, 20))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    history.append(loss.item())
print(f"before the second stage {history[249]:.3g}, at its start {history[250]:.3g}")
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
