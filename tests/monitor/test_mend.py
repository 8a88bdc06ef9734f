"""`--mend`: what it says it did is what happened."""

import subprocess
import sys

import field
import pytest
from watched_loops import RUNS, found, loop, script

DROPPING = """
class Centre(nn.Module):
    mean, count = torch.zeros(8), 0
    def forward(self, x):
        self.count += 1
        self.mean = self.mean + (x.detach().mean(0) - self.mean) / self.count
        return x - self.mean
model = nn.Sequential(nn.Linear(8, 8), Centre(), nn.BatchNorm1d(8), nn.Linear(8, 2))
batches = torch.randn(8, 2, 16, 8)
batches[4, {bad}, 3, 0] = torch.nan
optimiser = None if {by_hand} else torch.optim.AdamW(model.parameters())
scaler, loss_of = torch.amp.GradScaler("cpu", 4.0), lambda x: model(x).square().mean()
for pair in batches if {watched} else batches[[0, 1, 2, 3, 5, 6, 7]]:
    {body}
print([each.tolist() for each in (*model.state_dict().values(), model[1].mean)], model[1].count)
"""
LOOPS = {
    "by hand": "model.zero_grad(); loss_of(pair[0]).backward()\n    for each in model.parameters(): each.data -= 0.01 * each.grad",
    "accumulating": "optimiser.zero_grad()\n    for x in pair: (loss := loss_of(x)).item(); loss.backward()\n    optimiser.step()",
    "skipping before backward": "if (loss := loss_of(pair[0])).isfinite(): optimiser.zero_grad(); loss.backward(); optimiser.step()",
    "skipping after backward": "(loss := loss_of(pair[0])).backward()\n    if loss.isfinite(): optimiser.step(); optimiser.zero_grad()",
    "a scaler": "optimiser.zero_grad(); scaler.scale(loss_of(pair[0])).backward(); scaler.step(optimiser); scaler.update()",
    "a closure": "optimiser.step(lambda: (optimiser.zero_grad(), loss_of(pair[0]).backward()))",
}


@pytest.mark.parametrize(
    ("name", "bad"), [*((name, "0") for name in LOOPS), ("accumulating", "1"), ("accumulating", ":")]
)
@pytest.mark.slow
@pytest.mark.oldest
def test_a_dropped_update_ends_as_the_run_without_that_batch_does(tmp_path, name, bad):
    text = lambda watched: DROPPING.format(bad=bad, by_hand=name == "by hand", body=LOOPS[name], watched=watched)  # noqa: E731
    mended, without = (
        script(tmp_path, text(True), mend=True)[1],
        script(tmp_path / "plain", text(False), prepare=None)[1],
    )
    assert found(mended, "step", "was_mended") == [(5, True)] and mended.out == without.out != ""


BAD_SAMPLES = "x[2] /= step < 5 or step % {} != 0\nmodel(x).square().mean().backward()\noptimiser.step()"


@pytest.mark.slow
@pytest.mark.oldest
def test_bad_batches_are_dropped_for_as_long_as_they_are_rare(tmp_path):
    rare = loop(tmp_path, BAD_SAMPLES.format(5), steps=70, mend=True)[1]
    assert "finite True" in rare.out and rare.err.count("Dropped") == 13 and rare.recovered
    often = loop(tmp_path / "often", BAD_SAMPLES.format(1), mend=True)[1]
    assert found(often, "step", "was_mended") == [(6, True), (16, False)] and often.recovered is False


@pytest.mark.parametrize("bad", [0, 5])
def test_no_recovery_is_claimed_without_an_earlier_level_or_without_learning(tmp_path, bad):
    body = f"x[2] /= step != {bad}\n(model(x) * 0 + 1).mean().backward()\noptimiser.step()"
    run = loop(tmp_path, body, steps=12, mend=True)[1]
    assert found(run, "was_mended") == [(True,)] and run.recovered is None


def test_nothing_is_altered_where_the_code_must_change(tmp_path):
    run = field.run(RUNS.parents[1] / "benchmarks/scripts/ctc_masked_class.py", tmp_path, mend=True)
    assert found(run, "was_mended") == [(False,)] and "final loss nan" in run.out and run.recovered is None


def test_a_failure_after_a_mend_is_told_and_stops_the_run(tmp_path):
    body = """
with torch.autocast("cpu", torch.float16): y = model(x * 1e6 ** (step == 2)).float()
(y * (step < 6)).abs().sqrt().mean().backward()  # born
optimiser.step()
"""
    born, run = loop(tmp_path, body, mend=True, stop=True)
    assert found(run, "step", "was_mended") == [(3, True), (7, False)] and run.findings[1]["location"] == born
    assert (run.status, run.recovered) == (1, False)


def test_backward_is_taken_out_of_autocast_where_the_remedy_needs_that(tmp_path):
    inside, outside = (
        field.run(RUNS / "backward_inside_autocast.py", tmp_path / f"{len(words)}", arguments=words, mend=True)
        for words in ([], ["outside"])
    )
    assert inside.out == outside.out and inside.out.count("nan") == 1 and found(inside, "module") == [("proj",)]


def test_a_plain_attribute_that_an_earlier_step_corrupted_is_put_back(tmp_path):
    run = field.run(RUNS.parents[1] / "benchmarks/scripts/attribute_statistics.py", tmp_path, mend=True)
    assert float(run.out.split()[2]) < 0.2 and run.recovered


KEY_BIAS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.q, self.k, self.v, self.head = (nn.Linear(16, 16) for _ in range(5))
    def forward(self, x):
        x = self.front(x)
        return self.head(x + (self.q(x) @ self.k(x).mT).float().softmax(-1).to(x.dtype) @ self.v(x))
model, sound = Net(), torch.randn(4, 10, 16)
model.k.bias.data.normal_(0, 300); model.q.weight.data *= 0.1; model.k.weight.data *= 0.01
before, optimiser = model(sound).detach(), torch.optim.SGD(model.parameters(), 0.0)
for step in range(4):
    batch = sound.clone()
    batch[{}] *= 3000 if step == 2 else 1
    with torch.autocast("cpu", torch.float16):
        loss = model(batch).float().log_softmax(-1).mean()
    optimiser.zero_grad(); loss.backward(); optimiser.step()
(fresh := Net()).load_state_dict(model.state_dict())
print(float((fresh(sound).detach() - before).norm() / before.norm()))
"""


@pytest.mark.parametrize("loud", ["0", ":"])
def test_an_exact_remedy_keeps_the_function_on_ordinary_batches(tmp_path, loud):
    run = script(tmp_path, KEY_BIAS.format(loud), mend=True)[1]
    dropped = [name for cure in run.findings[0]["cures"] for name in cure.get("biases", [])]
    assert dropped == ["k.bias"] * (loud == "0") and float(run.out) < 1e-3


@pytest.mark.libraries
@pytest.mark.slow
@pytest.mark.oldest
def test_what_is_saved_or_traced_after_a_mend_needs_no_nanbench(tmp_path):
    text = """
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4) * 1e6
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().square().mean()
    loss.backward()
    torch.save((model, x, model(x)), "model.pt")
    torch.jit.trace(model, x).save("traced.pt")
    torch.jit.script(model).save("scripted.pt")
    torch.export.save(torch.export.export(model, (x,)), "exported.pt2")
    """
    run = script(tmp_path, text, mend=True)[1]
    assert (run.status, found(run, "was_mended")) == (0, [(True,)]) and "does not hold the remedy" in run.err, run.err
    check = """import sys, torch; sys.modules["nanbench"] = None
model, x, y = torch.load("model.pt", weights_only=False)
others = torch.jit.load("traced.pt"), torch.jit.load("scripted.pt"), torch.export.load("exported.pt2").module()
assert all(torch.allclose(each(x), y) for each in (model, *others))"""
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


HEADS = """
import torch.nn.functional as F
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.mix, self.table = nn.Linear(8, 8), nn.Linear(8, 24), nn.Parameter(torch.randn(2, 6, 6))
        {change}
    def forward(self, x):
        q, k, v = self.mix(self.front(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        gains = torch.tensor([1, 1.1**step]).view(2, 1, 1).to(q)  # the second head grows
        self.peak = (q * gains @ k.mT / 2).detach().float().abs().max()
        return {attend}
model, x = Attention().to({dtype}), torch.randn(3, 6, 8).to({dtype})
masters = [each if each.dtype == torch.float32 else each.detach().float() for each in model.parameters()]
start, optimiser = [each.detach().clone() for each in masters], torch.optim.SGD(masters, 0.0)
for step in range(150):
    model.zero_grad(); model(x[: 1 + step % 2].repeat(1 + step, 1, 1)).float().mean().backward(); optimiser.step()
    for each, master in zip(model.parameters(), masters): each.data.copy_(master)
changed = [(now != then).reshape(len(now), -1).any(1).nonzero().flatten().tolist() for now, then in zip(masters, start)]
print(int(model.peak), {{name: rows for (name, _), rows in zip(model.named_parameters(), changed) if rows}})
"""
PLAIN = "(q * gains @ k.mT / 2).softmax(-1) @ v"


@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (PLAIN, "torch.float32"),
        ("(q * gains @ k.mT / 2 + self.table).softmax(-1) @ v", "torch.float32"),
        ("F.scaled_dot_product_attention(q * gains, k, v)", "torch.bfloat16"),
    ],
)
@pytest.mark.slow
@pytest.mark.oldest
def test_scores_that_run_away_are_held_by_their_own_heads_weights_alone(tmp_path, attend, dtype):
    run = script(tmp_path, HEADS.format(attend=attend, dtype=dtype, change=""), mend=True)[1]
    peak, rows = run.out.strip().split(" ", 1)
    assert found(run, "kind", "was_mended") == [("growth", True)] and int(peak) < 65504, run.err
    assert rows == str(dict.fromkeys(["mix.weight", "mix.bias"], (4, 5, 6, 7, 12, 13, 14, 15))).replace(
        "(", "["
    ).replace(")", "]")
    assert {each["target"] for each in run.stored["changes"]} == {"mix.weight", "mix.bias"}


@pytest.mark.parametrize(
    ("attend", "change"),
    [
        ("(F.normalize(q, dim=-1) * gains @ F.normalize(k, dim=-1).mT).softmax(-1) @ v", ""),
        ("(q * gains @ k.mT).softmax(-1) @ (q + k)", ""),
        (PLAIN, "nn.utils.parametrizations.weight_norm(self.mix)"),
        (PLAIN, "self.mix.requires_grad_(False)"),
    ],
)
@pytest.mark.slow
@pytest.mark.oldest
def test_weights_that_fail_the_trial_are_left_alone_and_the_report_says_so(tmp_path, attend, change):
    run = script(tmp_path, HEADS.format(attend=attend, dtype="torch.float32", change=change), mend=True)[1]
    assert found(run, "kind", "was_mended") == [("growth", False)] and run.findings[0]["mended"], run.err
    assert run.out.strip().endswith("{}") and run.stored["changes"] == []


CODEBOOK = """
class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 128)
        {codes}
    def forward(self, x):
        z = self.encoder(x)
        self.codes.data.mul_(0.99).add_(z.detach().mean(0), alpha=0.01)
        return (z - self.codes[:8]).square().mean()
model = Quantiser()
optimiser = torch.optim.Adam(model.encoder.parameters())
for step in range(8):
    x = torch.randn(8, 4)
    x[0] /= step != {bad}
    optimiser.zero_grad(); model(x).backward(); optimiser.step()
print(bool(model.codes.isfinite().all()))
"""
LARGE = "self.register_buffer('codes', torch.randn(1024, 128))"


@pytest.mark.parametrize(
    ("codes", "bad", "is_finite"),
    [(LARGE, 5, True), ("self.codes = nn.Parameter(torch.randn(8, 128), False)", 5, True), (LARGE, 0, False)],
)
def test_a_dropped_update_leaves_the_model_finite_or_the_run_counts_as_failed(tmp_path, codes, bad, is_finite):
    text = CODEBOOK.format(codes=codes, bad=bad)
    assert script(tmp_path, text, mend=True)[1].out == f"{is_finite}\n"
    assert script(tmp_path / "stop", text, mend=True, stop=True)[1].status == (not is_finite)


def test_a_checkpoint_of_a_mended_half_model_loads_into_a_plain_one(tmp_path):
    text = """
    build = lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).half()
    model, x = build(), (torch.randn(16, 8) * 2000).half()
    for _ in range(30):
        model.zero_grad(); model(x).float().square().mean().backward()
    (fresh := build()).load_state_dict(model.state_dict())
    print(all(torch.equal(own, loaded) for own, loaded in zip(model.buffers(), fresh.buffers())))
    """
    assert script(tmp_path, text, mend=True)[1].out == "True\n"


def test_a_failure_that_cannot_be_mended_leaves_later_ones_to_be_mended(tmp_path):
    body = """
x[2] /= step != 9
loss = (model(x) * (step != 3)).abs().sqrt().mean()
loss.backward()
if step != 3: optimiser.step()
"""
    run = loop(tmp_path, body, mend=True)[1]
    assert found(run, "step", "was_mended") == [(4, False), (10, True)] and "finite True" in run.out
