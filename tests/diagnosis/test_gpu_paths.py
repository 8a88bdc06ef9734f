"""What differs on a GPU, as far as a CPU can show it."""

import ctypes
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanbench
from nanbench.diagnosis import gradients, guards, incidents, mechanisms
from nanbench.torch_compat.collectives import alone
from nanbench.tracing import state
from nanbench.tracing.calls import Call, clone_in_place
from nanbench.tracing.exact import in_fp64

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


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, at: x[at],
        lambda x, at: x.clone().index_put_((at,), torch.ones(())),
        lambda x, at: x.gather(0, at[:, None]),
        lambda x, at: x.index_select(0, at),
        lambda x, at: F.embedding(at, x),
        lambda x, at: F.nll_loss(x[:1], at),
        lambda x, at: F.binary_cross_entropy(at / 2.5, torch.ones(1)),
        lambda x, at: torch.multinomial(2.5 - at, 1),
    ],
)
def test_an_argument_that_would_end_a_cuda_process_never_reaches_its_kernel(pick):
    class Card(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            try:
                return func(*args, **(kwargs or {}))
            except (IndexError, RuntimeError):
                pytest.fail("device-side assert")

    with Card(), guards.CheckedArguments():
        pick(torch.ones(3, 3), torch.tensor([2]))
        with pytest.raises((IndexError, RuntimeError)):
            pick(torch.ones(3, 3), torch.tensor([3]))


def test_an_fp32_rerun_has_no_tf32_and_the_scripts_choice_is_put_back():
    seen = []

    def loss_fn(model, x):
        seen.append((model(x).dtype, torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return model(1e6 * x).sum()

    torch.set_float32_matmul_precision("high")
    try:
        assert nanbench.diagnose(nn.Linear(2, 2), loss_fn, torch.ones(1, 2), "fp16").fails_in_fp32 is False
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (torch.float32, "highest", False) in seen and (torch.float16, "high", True) in seen


def test_cudas_softmax_of_half_to_float_can_be_run_in_fp64():
    scores, aten = torch.randn(2, 3).half(), torch.ops.aten
    (forward,) = in_fp64(Call(aten._log_softmax.default, (scores, -1, True), {}), [scores])
    torch.testing.assert_close(forward, scores.double().log_softmax(-1))
    upstream = torch.full((2, 3), 1e6) * torch.eye(2, 3)
    call = Call(aten._log_softmax_backward_data.default, (upstream, forward.float(), -1, torch.float16), {})
    torch.testing.assert_close(in_fp64(call, [scores])[0].float(), (upstream - 1e6 * forward.exp()).float())


def test_the_infinite_padding_of_fused_attentions_other_results_is_no_failure():
    query = torch.ones(1, 1, 3, 4)
    assert Call(FUSED, (query, query, query), {}).outputs((query, torch.full((32,), torch.inf))) == [query]


def test_what_a_kernel_outside_torch_wrote_is_not_blamed_on_the_models_state():
    def loss_fn(model, x):
        written = torch.empty(2)
        ctypes.memset(written.data_ptr(), 0xFF, 8)
        return model(x * written).sum()

    found = nanbench.diagnose(nn.Linear(2, 2), loss_fn, torch.ones(2), "fp32")
    assert (found.phase, found.explanation) == ("forward", mechanisms.UNSEEN_KERNEL.sentence)


@pytest.mark.parametrize(("device", "expected"), [("cpu", 0.5), ("meta", 0)])
def test_gradients_on_a_card_are_compared_without_attention_dropout(monkeypatch, device, expected):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *given: given[4])
    with gradients._without_attention_dropout():
        assert F.scaled_dot_product_attention(*torch.ones(3, 1, device=device), dropout_p=0.5) == expected


def test_a_recurrent_layer_is_in_training_mode_for_its_backward_pass_but_drops_nothing():
    model, seen = nn.LSTM(2, 2, 2, dropout=0.5).eval(), set()
    model.register_forward_pre_hook(lambda layer, _: seen.add((layer.training, layer.dropout)))
    nanbench.headroom(model, lambda model, x: model(x)[0].sum(), torch.ones(3, 2))
    assert (True, 0) in seen and (True, 0.5) not in seen and (model.training, model.dropout) == (False, 0.5)


def test_an_incident_gives_its_own_cards_random_state_to_the_card_that_replays_it(monkeypatch):
    monkeypatch.setattr(incidents, "_device_of", lambda _: torch.device("cuda", 3))
    incident = incidents.Incident.of(nn.Identity(), [], state.random_state() | {"cudas": [*"abcd"]}, "fp16", 1)
    given = []
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *arguments: given.append(arguments))
    state.set_random_state(incident.random_state, torch.device("cuda", 0))
    assert given == [("d", torch.device("cuda", 0))]


def test_a_replay_moves_the_batch_as_the_parallel_wrapper_would():
    wrapper = nn.DataParallel(nn.Linear(2, 2, device="meta"))
    wrapper.module.forward, wrapper.device_ids = lambda x: x.device.type, [0]
    with alone():
        assert wrapper(torch.ones(2)) == "meta"


def test_each_replica_of_a_mended_module_runs_its_own_weights():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nanbench.Remedy.from_json('{"format": 1, "kind": "in_fp32", "modules": ["0"]}').apply(model)
    replica = model[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full((1, 1), 7.0), None
    assert replica(torch.ones(1)) == 7 != model(torch.ones(1))


def test_headroom_does_not_call_a_step_safe_that_it_could_not_run():
    def loss_fn(model, x):
        if (output := model(x)).dtype == torch.float16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return output.sum()

    room = nanbench.headroom(nn.Linear(2, 2), loss_fn, torch.ones(1, 2), loss_scale=1)
    assert (room.safe, room.holds) == (False, None)


class Project(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@pytest.mark.filterwarnings("ignore:.*CUDA")
def test_a_custom_backward_gets_its_autocast_again_as_on_a_gpu():
    model, batch = nn.Linear(4, 4), torch.randn(8, 4)

    def loss_fn(model, x):
        return Project.apply(model(x), model.weight).float().square().mean()

    assert nanbench.diagnose(model, loss_fn, batch).ok
    assert nanbench.headroom(model, loss_fn, batch, loss_scale=128).safe
    assert nanbench.fidelity(model, loss_fn, batch).cosine > 0.99


class CardDropout(nn.Module):
    """CUDA's kernel gives a thread's draws to 8 neighbours in half, and to 4 in fp32."""

    def forward(self, x):
        width = 16 // x.element_size()
        draws = torch.rand(x.numel() // 4, 8, dtype=torch.float32)
        return x * (draws[: x.numel() // width, :width].reshape(x.shape) > 0.5)


def test_a_step_that_fp32_passes_only_by_another_mask_is_not_blamed_on_the_precision():
    model, batch = nn.Sequential(nn.Linear(8, 8), CardDropout()), torch.randn(16, 8)

    def loss_fn(model, x):
        hidden = model(x).float()
        return (hidden / hidden.abs().sum(-1, keepdim=True)).square().sum()

    reports = []
    for seed in range(60):
        torch.manual_seed(seed)
        reports.append(nanbench.diagnose(model, loss_fn, batch))
    assert {report.fails_in_fp32 for report in reports if not report.ok} == {True}
