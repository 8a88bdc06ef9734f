"""With a dynamic loss scale, a recogniser whose CTC comes from a library never learns. Nothing is NaN."""

import os
import torch
from torch import nn

FIXED = os.environ.get("FIXED") == "1"
torch.manual_seed(0)
phones = torch.randn(9, 16)


def next_batch():
    text = torch.randint(1, 9, (8, 4))
    frames = torch.stack([text, text, torch.zeros_like(text)], -1).flatten(1)
    return (phones[frames] + 0.4 * torch.randn(8, 12, 16)).transpose(0, 1), text


def ctc(logits, text):
    return nn.functional.ctc_loss(logits.float().log_softmax(-1), text, [12] * 8, [4] * 8)


class LibraryCTC(torch.autograd.Function):  # works out its gradient in the forward pass, as a compiled kernel does
    @staticmethod
    def forward(context, logits, text):
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            cost = ctc(leaf, text)
            (context.slope,) = torch.autograd.grad(cost, leaf)
        return cost.detach()

    @staticmethod
    def backward(context, incoming):
        return context.slope, None  # born


model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 9))
optimiser = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, nesterov=True)
scaler, history = torch.amp.GradScaler("cpu", init_scale=1.0 if FIXED else 65536.0), []
for step in range(300):
    features, text = next_batch()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(features)
    loss = LibraryCTC.apply(logits.float(), text)
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    history.append(loss.item())
print(f"scale {scaler.get_scale():g}")
print(
    f"final loss {sum(history[-20:]) / 20:.4g} weights finite {all(bool(p.isfinite().all()) for p in model.parameters())}"
)
