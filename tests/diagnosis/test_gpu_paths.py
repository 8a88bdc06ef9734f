"""What differs on a GPU, as far as a CPU can show it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanbench
from nanbench.diagnosis import state
from nanbench.diagnosis.calls import Call, clone_in_place
from nanbench.diagnosis.exact import in_fp64
from nanbench.monitor import incidents

FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FUSED_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_in_fp64_is_written_out_and_never_calls_the_kernel(causal, monkeypatch):
    query, key, value, upstream = torch.randn(4, 2, 3, 5, 4, dtype=torch.float64).unbind()
    options = {"scale": 0.3, "attn_mask": None if causal else torch.randn(2, 3, 5, 5, dtype=torch.float64)}
    leaves = [tensor.clone().requires_grad_() for tensor in (query, key, value)]
    expected = F.scaled_dot_product_attention(*leaves, is_causal=causal, **options)
    monkeypatch.setattr(Call, "run", pytest.fail)
    forward = Call(FUSED, (query, key, value, 0.0, causal), options)
    torch.testing.assert_close(in_fp64(forward, []), [expected])
    backward = Call(FUSED_BACKWARD, (upstream, query, key, value, query, query, 0.0, causal), options)
    torch.testing.assert_close(in_fp64(backward, []), list(torch.autograd.grad(expected, leaves, upstream)))


def test_a_copy_of_a_mask_keeps_its_aligned_rows():
    mask = torch.randn(2, 1, 5, 8)[..., :5].expand(2, 3, 5, 5)
    twin = clone_in_place(mask)
    assert twin.stride() == (40, 0, 8, 1) and torch.equal(twin, mask) and twin.data_ptr() != mask.data_ptr()


def test_lengths_that_lay_on_the_host_stay_there_in_a_replay():
    model = nn.Linear(2, 2, device="meta")
    batch = {"x": torch.ones(2, device="meta"), "lengths": torch.tensor([2])}
    incident = incidents.Incident.of(model, batch, state.random_state(), "fp16", 1)
    with replace(incident, batch=batch | {"x": torch.ones(2)}).rerun(model, None) as rerun:  # as it loads
        assert {name: tensor.device.type for name, tensor in rerun.batch.items()} == {"x": "meta", "lengths": "cpu"}


def test_every_gpus_random_state_is_kept(monkeypatch):
    cards = ["first", "second"]
    stand_ins = {"is_initialized": lambda: True, "is_available": lambda: True, "device_count": lambda: 2}
    stand_ins |= {
        "get_rng_state_all": cards.copy,
        "set_rng_state_all": lambda states: cards.__setitem__(slice(None), states),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with state.left_as_found(nn.Identity()):
        cards[1] = "drawn from"
    assert cards == ["first", "second"]


def test_the_traced_backward_pass_stays_on_the_calling_thread():
    seen = []

    def loss_fn(model, x):
        seen.append(torch._C._is_multithreading_enabled())
        return model(x).sum()

    nanbench.diagnose(nn.Linear(2, 2), loss_fn, torch.ones(2))
    assert seen == [False] and torch._C._is_multithreading_enabled()
