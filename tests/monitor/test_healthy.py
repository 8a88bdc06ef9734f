"""The watch only observes a healthy run."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from watched_loops import found, loop, script

PARTS = {
    "numpy": "self.draw = np.random.default_rng(0).integers|x = x.index_fill(-1, torch.tensor(int(self.draw(16))), 0)",
    "python": "self.dice = random.Random(0)|x = x * (1 + self.dice.random() / 9)",
    "generator": "self.own = torch.Generator().manual_seed(1)|x = x + torch.randn(16, generator=self.own) / 9",
    "attribute": "self.mean = torch.zeros(16)|x = x - self.mean.lerp_(x.detach().float().mean((0, 1)), 0.1)",
    "metric": "self.seen = []|self.seen.append(x.detach().float().std())",
    "hook": "self.register_full_backward_hook(lambda *_: counts.update(['backward hook']))|pass",
    "attention": "self.mix = nn.MultiheadAttention(16, 2, 0.1, batch_first=True)|x = self.mix(x, x, x, need_weights=False)[0]",
    "recurrent": "self.rnn = nn.GRU(16, 16, batch_first=True)|x = self.rnn(x.float())[0]",
    "norm": "self.norm = nn.BatchNorm1d(5)|x = self.norm(x)",
    "signature": "pass|x = Named()(x, module='tts', self_=1)",
    "fused": "self.qkv = nn.Linear(16, 48)|x = x + F.scaled_dot_product_attention(*heads(self.qkv(x))).transpose(1, 2).flatten(2)",
    "cosine": "self.qkv = nn.Linear(16, 48)|q, k, v = heads(self.qkv(x)); x = x + mixed(F.normalize(q, dim=-1) * gain(), F.normalize(k, dim=-1), v)",
    "rotary": "self.qkv = nn.Linear(16, 48)|q, k, v = heads(self.qkv(x)); x = x + mixed(turned(q) * 99, turned(k), v)",
    "weight norm": "self.qkv = nn.utils.parametrizations.weight_norm(nn.Linear(16, 48))|q, k, v = heads(self.qkv(x)); x = x + mixed(q * gain(), k, v)",
    "tied": "self.one = nn.Linear(16, 16)|q, k, v = heads(self.one(x).repeat(1, 1, 3)); x = x + mixed(q * gain(), k, v)",
    "lora": "self.qkv, self.a, self.b = nn.Linear(16, 48).requires_grad_(False), nn.Linear(16, 2), nn.Linear(2, 48)|q, k, v = heads(self.qkv(x) + self.b(self.a(x)) / 9); x = x + mixed(q * gain(), k, v)",
    "checkpoint": "self.inner = nn.Linear(16, 16)|x = checkpoint(self.inner, x, use_reentrant=False)",
}
HABITS = {
    "trace": "torch.jit.trace(model[-1], torch.ones(2, 16))",
    "evaluate": "with torch.no_grad(): total += model.eval()(torch.zeros(2, 5).long()).sum().item(); model.train()",
    "caught error": "with contextlib.suppress(RuntimeError): torch.linalg.cholesky(-model[-1].weight[:, :4].square())",
    "vmap": "total += torch.func.vmap(model[-1])(torch.ones(3, 16)).sum().item()",
    "handled NaN": "total += np.nanmean([model(torch.zeros(2, 5).long())[:size].float().mean().item() for size in (0, 1)])",
    "second model": "other.zero_grad(); other(torch.ones(4)).sum().backward(); own.step(other)",
    "average": "torch._foreach_lerp_(average, [each.detach() for each in model.parameters()], 0.1)",
}
SCRIPT = """
import collections, contextlib, hashlib, random, warnings, numpy as np
from torch.utils.checkpoint import checkpoint
warnings.simplefilter("ignore")
counts, total, F = collections.Counter(), 0, nn.functional
heads = lambda x: x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
mixed = lambda q, k, v: ((q.float() @ k.float().mT).softmax(-1) @ v.float()).transpose(1, 2).flatten(2)
turned = lambda x: x * torch.arange(5)[:, None].cos() + x.roll(4, -1) * torch.arange(5)[:, None].sin()
gain = lambda: 2.0 ** min(step, 9)  # scores that grow large, and stay there
class Named(nn.Module):
    def forward(self, x, module, self_): return x
class WithModel(torch.optim.SGD):
    def step(self, model): super().step()
other = nn.Linear(4, 2)
own = WithModel(other.parameters(), 0.1)
{classes}
model = nn.Sequential(nn.Embedding(500, 16), {layers} nn.Linear(16, 4))
model.register_forward_pre_hook(lambda *_: counts.update(["forward"] * {counts_calls}))
average = [each.detach().clone() for each in model.parameters()]
optimiser = torch.optim.Adam(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=2, enabled={dtype} == torch.float16)
for step in range(14):
    for _ in range({accumulate}):
        with torch.autocast("cpu", {dtype}, enabled={dtype} != torch.float32):
            loss = nn.functional.cross_entropy(model(torch.randint(500, (8, 5))).mT, torch.randint(4, (8, 5)))
        scaler.scale(loss).backward()
    scaler.step(optimiser); scaler.update(); optimiser.zero_grad()
{habits}
state = b"".join(each.numpy().tobytes() for each in (*model.state_dict().values(), *average, torch.get_rng_state()))
print(hashlib.sha256(state).hexdigest(), sorted(counts.items()), total, scaler.get_scale())
"""


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from(list(PARTS)), max_size=4, unique=True),
    st.lists(st.sampled_from(list(HABITS)), max_size=2, unique=True),
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.integers(1, 3),
    st.booleans(),
)
@example([*list(PARTS)[:7], "norm", "signature", "checkpoint"], list(HABITS), "float16", 2, True)
@example(["fused", "cosine", "rotary", "weight norm", "tied", "lora"], ["second model"], "float32", 1, True)
@pytest.mark.slow
@pytest.mark.oldest
def test_a_script_built_from_parts_ends_bit_for_bit_as_it_does_unwatched(parts, habits, dtype, accumulate, mend):
    layer = "class Part{}(nn.Module):\n def __init__(self):\n  super().__init__(); {}\n def forward(self, x):\n  {}\n  return x + 0\n"
    text = SCRIPT.format(
        classes="".join(layer.format(number, *PARTS[name].split("|")) for number, name in enumerate(parts)),
        layers="".join(f"Part{number}(), " for number in range(len(parts))),
        habits="\n".join(f"    {HABITS[name]}" for name in habits),
        dtype=f"torch.{dtype}",
        accumulate=accumulate,
        # Growing scores give skips that are in doubt, and those are run again.
        counts_calls=dtype != "float16" or not any("heads(" in PARTS[name] for name in parts),
    )
    with tempfile.TemporaryDirectory() as folder:
        plain, watched = script(Path(folder, "plain"), text, prepare=None)[1], script(Path(folder), text, mend=mend)[1]
    assert plain.status == 0, plain.err
    failures = [each for each in watched.findings if each["kind"] not in ("growth", "inaccurate")]
    assert (watched.status, watched.out, failures, watched.stored["changes"]) == (0, plain.out, [], []), watched.err


@pytest.mark.parametrize("region", ["torch.no_grad()", "torch.enable_grad()"])
def test_validation_keeps_no_batches(tmp_path, region):
    body = f"""
model(x).square().mean().backward()
optimiser.step()
with {region}:
    for number in range(300):
        loss = model.eval()(torch.randn(6, 4)).mean()
        total = total + (loss.item() if loss.requires_grad else loss)
        if number in (99, 299): print(sum(type(each) is torch.Tensor and each.shape == (6, 4) for each in gc.get_objects()))
"""
    early, late = map(int, loop(tmp_path, body, "import gc; total = 0", steps=1)[1].out.splitlines()[:2])
    assert late <= early < 40


ON_A_CARD = """
import types, nanbench.monitor.readings as readings
from torch.utils._python_dispatch import TorchDispatchMode
waits, sent = [], []

def send_to_host(tensor):  # no number arrives until it, or a later one, is waited for
    number = len(sent)
    sent.append(False)
    def wait():
        waits.append("event")
        sent[: number + 1] = [True] * (number + 1)
    return tensor.clone(), types.SimpleNamespace(query=lambda: sent[number], synchronize=wait)

class HostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits.extend([func] * (func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)))
        return func(*args, **(kwargs or {}))

readings.send_to_host = send_to_host
optimiser = torch.optim.SGD(model.parameters(), 1e-3)
"""


def test_an_ordinary_update_waits_for_the_device_once(tmp_path):
    body = """
waits.clear()
with HostReads():
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()
    with torch.no_grad(): model(x)
print(len(waits), end=" ")
"""
    counts = loop(tmp_path, body, ON_A_CARD)[1].out.split()[:30]
    assert counts[8:] == ["1"] * 22


@pytest.mark.parametrize("cleaning", ["pass", "for each in model.parameters(): each.grad.nan_to_num_(0, 0, 0)"])
def test_a_failure_whose_numbers_come_late_gets_its_cause_whatever_the_script_does_next(tmp_path, cleaning):
    body = f"(model(x) * (step != 9)).abs().sqrt().mean().backward()  # born\n{cleaning}\noptimiser.step()"
    born, run = loop(tmp_path, body, late=True)
    assert found(run, "step", "location") == [(10, born)]


def test_nothing_is_read_or_kept_while_a_cuda_graph_is_captured(tmp_path):
    setup = (
        ON_A_CARD
        + "readings.send_to_host = None\ntorch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True"
    )
    run = loop(tmp_path, "with torch.no_grad(): model(x / 0)", setup)[1]
    assert (run.status, run.findings, run.notes) == (0, [], [])


def test_a_sample_that_runs_out_of_memory_is_dropped_and_the_run_goes_on(tmp_path):
    setup = "import nanbench.tracing.twins as twins\ndef full(*_): raise MemoryError\ntwins.Twins.prepare = full"
    body = "with torch.autocast('cpu', torch.bfloat16): loss = model(x).square().mean()\nloss.backward()\noptimiser.step()\nprint(loss.item())"
    assert loop(tmp_path, body, setup)[1][:4] == loop(tmp_path / "plain", body, prepare=None)[1][:4]


def test_frozen_integer_weights_are_passed_over(tmp_path):
    setup = "model.packed = nn.Parameter(torch.ones(3, dtype=torch.uint8), False)\noptimiser.add_param_group({'params': [model.packed]})"
    run = loop(tmp_path, "model(x / (step != 3)).square().mean().backward()\noptimiser.step()", setup)[1]
    assert [finding["step"] for finding in run.findings] == [4]
