from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nanbench.bench.config.layers import (
    Arithmetic,
    LipSettings,
    SpecAugment,
)
from nanbench.bench.models.attention import Attention, PatchAttention, padding_mask
from nanbench.bench.models.conformer import TimeConvolution
from nanbench.bench.models.dropout import Dropout
from nanbench.bench.models.features import log_mel, spec_augment
from nanbench.bench.models.hybrid import teacher_forcing
from nanbench.bench.models.lips import LipResNet
from nanbench.bench.models.masked_speech import span_mask
from nanbench.bench.models.positions import OffsetTable, RelativePositions, rotate, sinusoids
from nanbench.bench.models.vocoder import griffin_lim
from nanbench.bench.models.wide_linear import use_faster_linear_layers


@pytest.mark.parametrize("fused", [False, True])
def test_plain_attention_is_torchs(fused):
    ours, theirs = Attention(8, 2, Arithmetic(fused=fused)), nn.MultiheadAttention(8, 2, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key.bias, ours.value.bias])
    theirs.out_proj.load_state_dict(ours.output.state_dict())
    x, attention_mask = torch.randn(2, 5, 8), padding_mask(torch.tensor([5, 3]), 5)
    torch.testing.assert_close(ours(x, attention_mask), theirs(x, x, x, key_padding_mask=attention_mask[:, 0, 0])[0])


@pytest.mark.parametrize(("frames", "fused"), list(product([1, 2, 7], [False, True])))
@pytest.mark.parametrize("kind", ["relative", "biased", "table"])
def test_offset_scores_match_the_formula_written_as_loops(kind, frames, fused):
    positions = OffsetTable(3, 4) if kind == "table" else RelativePositions(4, 1, query_biases=kind == "biased")
    u, v = nn.init.normal_(positions.biases)[:, 0, 0] if kind == "biased" else (0, 0)
    attention, x = Attention(4, 1, Arithmetic(fused=fused), positions), torch.randn(frames, 4)
    query, key, scores = attention.query(x), attention.key(x), torch.zeros(frames, frames)
    for i, j in product(range(frames), repeat=2):
        if kind == "table":
            offset = positions.table.weight[min(max(i - j, -3), 2) + 3]
        else:
            offset = positions.project(sinusoids(torch.tensor([i - j]), 4))[0]
        scores[i, j] = ((query[i] + u) @ key[j] + (query[i] + v) @ offset) / 2
    torch.testing.assert_close(attention(x[None])[0], attention.output(scores.softmax(-1) @ attention.value(x)))


def test_rotary_scores_depend_only_on_the_offset():
    query, key = torch.randn(2, 1, 8)
    score = lambda i, j: (rotate(query, torch.tensor([i]), 100) * rotate(key, torch.tensor([j]), 100)).sum().item()  # noqa: E731
    assert score(5, 2) == pytest.approx(score(13, 10), abs=1e-5)
    assert score(5, 2) != pytest.approx(score(5, 3), abs=1e-3)


@pytest.mark.parametrize("frames", [6, 7, 8])
def test_the_patch_mask_is_the_full_mask_padded_on_both_axes_and_pooled(frames):
    class Spy(nn.Module):
        def forward(self, x, attention_mask):
            self.attention_mask = attention_mask
            return x

    attention_mask, spy = padding_mask(torch.tensor([frames, 4, 2]), frames), Spy()
    PatchAttention(spy, 3, hide_padded_queries=True)(torch.randn(3, frames, 2), attention_mask)
    full = F.pad(attention_mask.expand(-1, -1, frames, -1).float(), (0, -frames % 3) * 2, value=1)
    expected = F.max_pool2d(full, 3).bool()
    assert torch.equal(spy.attention_mask.expand_as(expected), expected)


def test_the_lip_stem_is_a_3d_convolution():
    net = LipResNet(LipSettings(stem_kernel=(3, 5), channels=(4,), blocks=1), lambda _: nn.ReLU(), stem_bias=True)
    stem, video, seen = net.stem[0], torch.randn(2, 6, 16, 16), []
    stem.register_forward_hook(lambda module, inputs, output: seen.append(output))
    net(video)
    expected = F.conv3d(video[:, None], stem.weight[:, None], stem.bias, (1, 2, 2), (1, 2, 2))
    torch.testing.assert_close(seen[0], expected.transpose(1, 2).flatten(0, 1))


@pytest.mark.parametrize(("kernel", "stride", "frames"), [(5, 1, 9), (5, 2, 5), (4, 1, 9)])
def test_the_time_convolution_is_a_1d_one(kernel, stride, frames):
    ours, x = TimeConvolution(6, kernel, 3, stride), torch.randn(2, 9, 6)
    expected = F.conv1d(x.mT, ours.weight[:, :, 0], ours.bias, stride, kernel // 2, groups=3).mT
    torch.testing.assert_close(ours(x), expected[:, :frames])


def test_dropout_drops_its_share_keeps_the_mean_and_is_the_same_in_every_dtype():
    dropped = []
    for dtype in (torch.float32, torch.float16):
        torch.manual_seed(0)
        dropped.append(Dropout(0.1)(torch.ones(100_001, dtype=dtype)).float())
    assert (dropped[0] == 0).float().mean() == pytest.approx(0.1, abs=0.004)
    assert dropped[0].mean() == pytest.approx(1, abs=0.005)
    assert torch.equal(dropped[0] == 0, dropped[1] == 0)


def test_log_mel_is_torchaudios():
    import torchaudio

    sound = torch.randn(2, 4000)
    expected = torchaudio.transforms.MelSpectrogram(16000, 512, 400, 160, n_mels=80)(sound)
    torch.testing.assert_close(log_mel(sound), (expected + 1e-9).log().mT, atol=1e-4, rtol=1e-4)


def test_time_masks_are_sized_by_each_clip_and_stay_inside_it():
    features, lengths = torch.randn(50, 200, 8), torch.full((50,), 40)
    changed = (
        spec_augment(features, lengths, SpecAugment(band_masks=0, time_masks=1, time_share=0.25)) != features
    ).any(-1)
    assert changed.sum(1).max() == 10 and not changed[:, 40:].any()


def test_wav2vec2s_spans_hide_about_half_the_frames():
    masked = span_mask(torch.full((200,), 500), 600, 0.065, 10)
    assert masked[:, :500].float().mean() == pytest.approx(1 - (1 - 0.065) ** 10, abs=0.01)
    assert not masked[:, 500:].any()


def test_teacher_forcing_shifts_by_one_and_ignores_padding():
    inputs, targets = teacher_forcing(torch.tensor([[4, 5], [6, 0]]), torch.tensor([2, 1]), end=9)
    assert (inputs.tolist(), targets.tolist()) == ([[9, 4, 5], [9, 6, 0]], [[4, 5, 9], [6, 9, -100]])


def test_the_vocoder_brings_a_tone_back_at_its_pitch():
    tone = 0.3 * torch.sin(2 * torch.pi * 440 * torch.arange(16000) / 16000)
    sound = griffin_lim(log_mel(tone[None], floor=1e-5)[0], 16000, 1e-5)
    assert abs(torch.fft.rfft(sound).abs().argmax() - 440) < 20
    assert sound.std().item() == pytest.approx(tone.std().item(), rel=0.3)


def test_linear_layers_through_onednn_compute_the_same_function():
    model, x = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 3, bias=False)), torch.randn(2, 7, 8)
    expected = model(x), *torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    use_faster_linear_layers(model)
    assert type(model[0]) is not nn.Linear
    torch.testing.assert_close(
        (model(x), *torch.autograd.grad(model(x).square().sum(), list(model.parameters()))), expected
    )
