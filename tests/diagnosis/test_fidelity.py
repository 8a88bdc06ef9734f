import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanbench


class Attention(nn.Module):
    def __init__(self, rotary=False, fused=False):
        super().__init__()
        self.rotary, self.fused = rotary, fused
        self.first, self.second = nn.Linear(8, 24 if fused else 8), nn.Linear(8, 8)  # no name gives the keys away
        with torch.no_grad():
            self.first.bias[:8] = 30
            (self.first.bias[8:16] if fused else self.second.bias).fill_(400)

    def forward(self, x):
        query, key, value = self.first(x).chunk(3, -1) if self.fused else (self.first(x), self.second(x), x)
        if self.rotary:
            key = key * (0.01 * torch.arange(x.shape[1])[:, None] * torch.arange(8)).cos().to(key.dtype)
        return ((query @ key.mT) / 50).softmax(-1) @ value


def model_with(**options):
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), Attention(**options), nn.Linear(8, 2))


def loss_of(model, x):
    return model(x).float().square().mean()


def test_fidelity_is_the_plain_cosine_under_the_same_dropout_and_names_the_source():
    model, x = model_with(), torch.randn(4, 12, 8)

    def gradient(precision):
        torch.manual_seed(1)
        with nanbench.autocast(precision):
            loss = loss_of(model, x)
            return [part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]

    half, true = gradient("bf16"), gradient("fp32")
    torch.manual_seed(1)
    found = nanbench.fidelity(model, loss_of, x, "bf16")
    assert found.cosine == pytest.approx(float(F.cosine_similarity(torch.cat(half), torch.cat(true), 0)), abs=1e-5)
    first = F.cosine_similarity(torch.cat(half[:2]), torch.cat(true[:2]), 0)
    assert found.modules["0"].cosine == pytest.approx(float(first), abs=1e-5)
    assert found.cosine < 0.999 < found.cosine_with_source_in_fp32 and found.source == "2"
    assert -1 < found.between_batches < 1 and all(weight.grad is None for weight in model.parameters())
    assert math.isnan(nanbench.fidelity(model, loss_of, x, "fp16").cosine)


def test_dropout_is_not_taken_for_error():
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.9), nn.Linear(64, 2))
    assert nanbench.fidelity(model, loss_of, torch.randn(2, 8), "fp16").cosine > 0.9999


@pytest.mark.parametrize(("options", "bias"), [({}, "2.second.bias"), ({"fused": True}, "2.first.bias[8:16]")])
def test_the_first_remedy_is_exact_and_mends_the_step(options, bias):
    model, x = model_with(**options).eval(), torch.randn(4, 12, 8)
    before, remedy = model(x), nanbench.diagnose(model, loss_of, x, "fp16").cures[0]
    assert remedy.biases == (bias,)
    remedy.apply(model)
    assert torch.allclose(model(x), before, atol=1e-3) and nanbench.diagnose(model, loss_of, x, "fp16").ok


def test_a_key_bias_ahead_of_a_rotary_embedding_is_kept():
    remedies = nanbench.diagnose(model_with(rotary=True), loss_of, torch.randn(4, 12, 8), "fp16").remedies
    assert remedies[0] == "run 2 in fp32"
