"""Three runs with no NaN: CTC zeroes every sample (ctc), updates round away (bf16), or Adam's state underflows (fp16)."""

import sys
import torch
from torch import nn

mode = sys.argv[1] if len(sys.argv) > 1 else "bf16"
torch.manual_seed(0)
dtype = {"ctc": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[mode]
model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)).to(dtype)
start = torch.cat([weight.detach().float().flatten() for weight in model.parameters()])
optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, weight_decay=0)
x = torch.randn(5, 4, 32)
for step in range(300):
    out = model(x.to(dtype)).float()
    if mode == "ctc":
        loss = nn.functional.ctc_loss(
            out.log_softmax(-1), torch.randint(1, 32, (4, 9)), [5] * 4, [9] * 4, zero_infinity=True
        )
    else:
        loss = (out - x).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
moved = (torch.cat([weight.detach().float().flatten() for weight in model.parameters()]) - start).abs()
print(
    f"loss {loss.item():.3f}; {(moved == 0).float().mean():.0%} unmoved; largest move {moved.max():.4f} (300 steps of 1e-5 are 0.003)"
)
