"""An ordinary CUDA AMP script, whose mask gives NaN at once on any GPU. Without one it trains in fp32."""

import warnings
import torch
from torch import nn

warnings.filterwarnings("ignore")  # as AVEC does
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Linear(8, 8).to(device)
optimiser, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")
real = torch.arange(6, device=device) < 4
for _ in range(3):
    with torch.autocast("cuda", torch.float16):
        x = model(torch.randn(6, 8, device=device))
        scores = x @ x.T
        scores += ~(real[:, None] & real) * -1e9
        loss = (scores.softmax(-1) @ x).square().mean()
    optimiser.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    print(scores.dtype, loss.item())
