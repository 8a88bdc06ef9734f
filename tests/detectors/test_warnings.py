"""Trouble that stays finite, each kind beside a healthy run that looks like it."""

import json
import re

import field
import pytest
from watched_loops import RUNS, found, loop, script

SCRIPTS = RUNS.parents[1] / "benchmarks/scripts"


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True])
def test_a_growth_is_told_long_before_its_nan_which_tells_the_climb(tmp_path, late):
    run = field.run(SCRIPTS / "attention_growth.py", tmp_path, late=late)
    growth, failure, *later = run.findings
    # On some CPUs the NaNs sink the loss scale so far that the next finite gradients underflow.
    assert [each["kind"] for each in later] in ([], ["lost_update"])
    assert (growth["kind"], failure["kind"]) == ("growth", "nonfinite") and growth["step"] < failure["step"] - 200
    assert growth["location"] == failure["location"] == field.born_line(SCRIPTS / "attention_growth.py")
    assert "at update 1," in failure["explanation"]
    page = json.loads(re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text())[1])
    assert [each["step"] for each in page["findings"]] == [each["step"] for each in run.findings]
    assert (
        page["curves"]["loss scale"][0] == [1, 128]
        and page["curves"]["largest attention logit/the top level"][-1][1] > 1000
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recovered"), [(SCRIPTS / "attention_growth.py", True), (RUNS / "slow_drift.py", False)]
)
def test_the_summary_says_whether_a_mended_run_recovered(tmp_path, name, recovered):
    run = field.run(name, tmp_path, mend=True)
    assert (run.findings[0]["kind"], run.findings[0]["was_mended"], run.recovered) == ("growth", True, recovered)


@pytest.mark.parametrize(
    ("name", "argument", "expected"),
    [
        ("slow_drift", "bf16", [("growth", "bmm"), ("diverged", None)]),
        ("silent_stalls", "ctc", [("lost_update", "ctc_loss")]),
        ("silent_stalls", "bf16", [("lost_update", "AdamW.step")]),
        ("silent_stalls", "fp16", [("lost_update", "AdamW.step")]),
        ("divergence_from_the_rate", "2", [("diverged", None)]),
        ("divergence_from_the_rate", "0.02", []),
    ],
)
@pytest.mark.slow
@pytest.mark.oldest
def test_a_run_without_a_nan_gets_its_kind(tmp_path, name, argument, expected):
    assert found(field.run(RUNS / f"{name}.py", tmp_path, arguments=[argument]), "kind", "op") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "clip_while_scaled",
        "norm_square_overflow",
        "rotary_positions",
        "ema_rounds_away",
        "loss_ignores_scale",
        "scalar_codes_collide",
        "spike_never_recovers",
        "uncleared_gradients",
        "updates_round_away",
    ],
)
def test_the_cured_form_gets_no_finding(tmp_path, name):
    (cured := tmp_path / "cured.py").write_text(
        (SCRIPTS / f"{name}.py").read_text().replace('os.environ.get("FIXED") == "1"', "True")
    )
    assert field.run(cured, tmp_path).findings == []


PLAIN = "model(x).sub(x[:, :1]).square().mean().backward()\noptimiser.step()"
AVERAGE = PLAIN + "\nwith torch.no_grad(): average.mul_({0}).add_(model[0].weight, alpha=1 - {0})  # born"
PHASE = """
phase = (torch.rand(6, 4000).to({}).cumsum(1))[:, -4:]  # born
with torch.autocast("cpu", torch.bfloat16): loss = model(phase.sin() + x / 9).float().square().mean()
loss.backward()
optimiser.step()
"""
IN_BF16 = "optimiser.param_groups[0]['lr'] = 0.03\naverage = (model[0].weight.detach() + 1).bfloat16()"
KINDS = {
    "an average in bf16": (AVERAGE.format(0.9995), IN_BF16, "lost_update"),
    "a fast average in bf16": (AVERAGE.format(0.5), IN_BF16, None),
    "a coarse phase": (PHASE.format("torch.bfloat16"), "", "inaccurate"),
    "a phase in fp32": (PHASE.format("torch.float32"), "", None),
    "gradients that are all zero": (
        "model(x).round().add(1).square().mean().backward()  # born\noptimiser.step()",
        "",
        "lost_update",
    ),
    "a loss that drops to nothing": (
        "(model(x) - 9).square().mean().mul(step < 12).backward()  # born\noptimiser.step()",
        "",
        "lost_update",
    ),
    "a loss that the scaler never scaled": (
        "scaler.scale(loss := model(x).square().mean())  # born\nloss.backward()\nscaler.step(optimiser)\nscaler.update()",
        "scaler = torch.amp.GradScaler('cpu')",
        "lost_update",
    ),
    "gradients that pile up": (PLAIN + "  # born", "optimiser.zero_grad = lambda: None", "lost_update"),
    "gradients cleared by hand": (
        PLAIN + "\nfor each in model.parameters(): each.grad.data.zero_()",
        "optimiser.zero_grad = lambda: None",
        None,
    ),
}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
@pytest.mark.oldest
def test_kinds_on_no_list(tmp_path, name):
    body, setup, kind = KINDS[name]
    born, run = loop(tmp_path, body, setup, steps=260 if "average" in name else 50)
    assert found(run, "kind", "location") == [(kind, born)] * bool(kind), run.err


CURRICULUM = """
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
optimiser = torch.optim.SGD(model.parameters(), 0.2)
for step in range(400):
    x = torch.randn(32, 8)
    loss = (model(x) - x - torch.randn(32, 8) * {noise}).square().mean()
    optimiser.zero_grad(); loss.backward(); optimiser.step()
    if step % 100 == 49: torch.save(model.state_dict(), f"update{{step + 1}}.pt")
    if step == 200 and {dies}: model[0].bias.data -= 99; model[2].bias.requires_grad_(False)
"""


@pytest.mark.parametrize("noise", ["(step >= 200)", "max(0, step - 100) / 200"])
def test_a_curriculum_is_no_finding(tmp_path, noise):
    assert script(tmp_path, CURRICULUM.format(noise=noise, dies=False))[1].findings == []


def test_a_frozen_run_names_the_checkpoint_to_go_back_to(tmp_path):
    (finding,) = script(tmp_path, CURRICULUM.format(noise=0, dies=True))[1].findings
    assert finding["kind"] == "diverged" and "update150.pt" in finding["advice"]


@pytest.mark.libraries
def test_tensorboard_has_each_point_while_the_run_goes_on(tmp_path):
    setup = "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\nlosses = []"
    body = """
(loss := model(x).square().mean()).backward()
optimiser.step()
losses.append((step + 1, loss.item()))
if step == 19:
    print(losses == [(each.step, each.value) for each in EventAccumulator("board").Reload().Scalars("nanbench/loss")])
"""
    run = loop(tmp_path, body, setup, tensorboard=tmp_path / "board")[1]
    assert run.out.startswith("True"), run.err
