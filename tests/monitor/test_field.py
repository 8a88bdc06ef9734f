"""The watch on plain training scripts, which know nothing of it."""

import json
import re
from pathlib import Path

import field
import pytest
from watched_loops import loop

SCRIPTS = Path(field.__file__).with_name("scripts")
INDEX = json.loads((SCRIPTS / "index.json").read_text())
# Where rounding decides the update at which a script fails, that is left out.
EXPECTED = json.loads(Path(__file__).with_name("expected_findings.json").read_text())
WORDS = {
    "distribution_check": "div(0, 0) = NaN",
    "adam_half": "eps of 1e-08 is 0 in fp16",
    "clip_inf_to_nan": "turns each Inf into NaN",
    "custom_backward": "exp overflows",
    "eval_only": "set_fastpath_enabled(False)",
    "gradient_underflow": "GradScaler",
    "ctc_masked_class": "finite value, such as -1e4",
    "empty_parameter": "Initialise it",
    "accumulated_bad_sample": "log is negative",
    "mel_loss_floor": "1e-10 in the clamp before it is 0 in fp16",
    "margin_acos": "Clamp the argument of acos",
    "mask_constant": "-1e+09, past fp16's limit",
    "activation_scale_collapse": "Guard the operation's input",
}


def final_loss(run):
    return float(re.search(r"final loss (\S+) weights finite True", run.out)[1])


@pytest.mark.parametrize("name", [name for name in INDEX if "healthy" not in name and name != "attention_growth"])
@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.oldest)])
@pytest.mark.slow
def test_each_fault_gets_its_kind_line_stage_and_fp32_verdict_as_the_one_finding(name, late, tmp_path):
    run, truth = field.run(SCRIPTS / f"{name}.py", tmp_path, late=late), INDEX[name]
    finding, *later = (each for each in run.findings if each["kind"] != "growth")
    if name == "relative_scores_sum":  # the product on the line before overflows too, and on some CPUs first
        finding["location"] = finding["location"].replace(":21", ":22")
        later = [each for each in later if not each["location"].endswith((":21", ":22"))]
    assert later == []
    # A divergence takes many updates, so the watch cannot try it in fp32, and must not claim to know.
    fails_in_fp32 = None if truth["finding"] == "diverged" else not truth["precision_is_cause"]
    expected = (
        truth["finding"],
        field.born_line(SCRIPTS / f"{name}.py"),
        truth["stage"],
        fails_in_fp32,
    )
    assert (finding["kind"], finding["location"], finding["stage"], finding["fails_in_fp32"]) == expected
    assert WORDS.get(name, "") in f"{finding['explanation']} {finding['advice']}"
    assert run.notes == [] and (run.stored["verdict"]["cause"] == "precision") == truth["precision_is_cause"]
    assert "use bf16" not in finding["remedies"][:-1]
    for held in EXPECTED.get(name, []):
        assert {key: finding[key] for key in held} == held
    if not late:
        assert (run.status, run.out) == field.run(SCRIPTS / f"{name}.py", tmp_path / "unwatched", None)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in INDEX if "healthy" in name])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_healthy_script_ends_under_mend_as_it_does_alone(name, seed, tmp_path):
    text, count = re.subn(r"manual_seed\(\d+\)", f"manual_seed({seed})", (SCRIPTS / f"{name}.py").read_text())
    (script := tmp_path / "train.py").write_text(text)
    run = field.run(script, tmp_path, mend=True, late=True)
    assert count and run[:2] == field.run(script, tmp_path / "alone", None)[:2] and run.stored["changes"] == []


@pytest.mark.parametrize("name", [name for name in INDEX if "healthy" in name])
@pytest.mark.slow
@pytest.mark.oldest
def test_a_healthy_script_gets_no_finding_and_prints_what_it_does_unwatched(name, tmp_path):
    run = field.run(SCRIPTS / f"{name}.py", tmp_path)
    assert run[:2] == field.run(SCRIPTS / f"{name}.py", tmp_path / "unwatched", None)[:2]
    assert run.findings == [] and run.recovered is None and len(run.err.splitlines()) == len(run.notes)


@pytest.mark.parametrize("name", ["wrapped_autocast", "mel_projection", "margin_acos", "mask_constant"])
@pytest.mark.slow
@pytest.mark.oldest
def test_a_mended_run_ends_about_where_its_cured_form_does(name, tmp_path):
    (cured := tmp_path / "cured.py").write_text((SCRIPTS / f"{name}.py").read_text().replace(*INDEX[name]["patch"]))
    mended = field.run(SCRIPTS / f"{name}.py", tmp_path, mend=True)
    assert final_loss(mended) == pytest.approx(final_loss(field.run(cured, tmp_path / "cured", None)), rel=0.3)
    assert "To make that last" in mended.findings[0]["mended"]


OTHER_FAULTS = {
    "a branch that is not taken": (
        "backward",
        "y = model(x)\ntorch.where(y > 1, y.sqrt(), y).mean().backward()  # born\noptimiser.step()",
    ),
    "a loss that the script skips": (
        "forward",
        "loss = (model(x).square() * (step != 9)).log().square().mean()  # born\n"
        "if not torch.isfinite(loss): continue\n"
        "loss.backward()\noptimiser.step()",
    ),
    "an assertion": (
        "forward",
        "y = model(x).acos()  # born\nassert not y.isnan().any()\ny.sum().backward()\noptimiser.step()",
    ),
    "a norm that overflows": (
        "clip",
        "(model(x).square().mean() * 1e19 / 1e-3).backward()\n"
        "nn.utils.clip_grad_norm_(model.parameters(), 1)  # born\noptimiser.step()",
    ),
    "gradients normalised by hand": (
        "clip",
        "(model(x).square().mean() * (step != 4)).backward()\nfor weight in model[3].parameters():\n"
        "    weight.grad /= weight.grad.norm()  # born\noptimiser.step()",
    ),
    "a skipped step": (
        "backward",
        "(model(x) * (step != 3)).abs().sqrt().mean().backward()  # born\n"
        "if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite(): optimiser.step()",
    ),
    "weights written by hand": (
        "state",
        "model(x).square().mean().backward()\noptimiser.step()\n"
        "if step == 5: model[3].weight.data = model[3].weight.data.log()  # born",
    ),
    "a gradient penalty": (
        "backward",
        "(slope,) = torch.autograd.grad((model(x.requires_grad_()) * (step != 2)).sum(), x, create_graph=True)\n"
        "(slope.square().sum(1).sqrt() - 1).square().mean().backward()  # born\noptimiser.step()",
    ),
}


@pytest.mark.parametrize("kind", OTHER_FAULTS)
def test_kinds_on_no_list_are_found(kind, tmp_path):
    born, run = loop(tmp_path, OTHER_FAULTS[kind][1])
    assert [(finding["stage"], finding["location"]) for finding in run.findings] == [(OTHER_FAULTS[kind][0], born)], (
        run.err
    )


def test_harmless_things_get_no_finding(tmp_path):
    body = """
y = model(x)
precision = (y > 99).sum() / (y > 99).sum()
print(precision.item(), y.detach().masked_fill(y < 0, -torch.inf).min().item(), torch.rand(1))
torch.where(y.detach().log().isnan(), 0, y).sum().backward()
optimiser.step()
try: model(x[:, :2])
except RuntimeError: pass
"""
    setup = "model.register_buffer('best', torch.tensor(torch.inf))"
    unwatched = loop(tmp_path, body, setup, prepare=None)[1]
    run = loop(tmp_path, body, setup)[1]
    assert run[:2] == unwatched[:2] and (run.status, run.findings) == (0, [])


def test_a_failure_that_does_not_repeat_is_said_to_be_one(tmp_path):
    setup = "import itertools; calls = itertools.count()\n"
    setup += "model.register_forward_hook(lambda _, __, y: y / (next(calls) != 3))"
    _, run = loop(tmp_path, "model(x).square().mean().backward()\noptimiser.step()", setup)
    assert [(finding["step"], finding["replay"]) for finding in run.findings] == [(4, "passed")]


BAD_SAMPLES = "x[2] /= step < 5 or step % {} != 0\nmodel(x).square().mean().backward()\noptimiser.step()"


def test_stop_ends_the_run_at_the_failure(tmp_path):
    _, run = loop(tmp_path, BAD_SAMPLES.format(5), stop=True)
    assert (run.status, run.out, run.findings[0]["step"]) == (1, "", 6)


def test_the_watchs_own_trouble_does_not_end_the_run(tmp_path):
    setup = "import nanbench.capture.tape as tape; tape.AutocastState.now = None"
    _, run = loop(tmp_path, "model(x).square().mean().backward()\noptimiser.step()", setup)
    assert run.status == 0 and "finite True" in run.out and "the watch has stopped" in run.err


@pytest.mark.slow
@pytest.mark.oldest
def test_what_the_watch_keeps_does_not_grow(tmp_path):
    body = """
for _ in range(10):
    (loss := model(torch.randn(6, 4)).square().mean()).backward()
    optimiser.step()
    total = total + loss
with torch.no_grad():
    for _ in range(50):
        total = total + model(torch.randn(6, 4)).mean()
if step in (5, 29): print(sum(type(each) is torch.Tensor for each in gc.get_objects()))
"""
    early, late = loop(tmp_path, body, "import gc; total = 0")[1].out.splitlines()[:2]
    assert int(late) <= int(early) < 1000
