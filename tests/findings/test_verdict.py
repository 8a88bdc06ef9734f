"""One verdict for the run."""

import json
import re

import pytest
from watched_loops import found, loop, script

from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Finding
from nanbench.findings.verdict import verdict_on
from nanbench.remedies.kinds import LowerLossScale

STEP = "\nloss.backward()\noptimiser.step()"
HALF = "with torch.autocast('cpu', torch.float16): "


@pytest.mark.parametrize(
    ("cause", "body"),
    [
        ("data", "loss = model(batches[step]).square().mean()"),
        ("code", "loss = (model(x) * (step != 4)).abs().sqrt().mean()"),
        ("precision", HALF + "loss = model(x * 1e6 ** (step == 4)).float().square().mean()"),
        ("precision", HALF + "loss = (model(x) - (x @ torch.zeros(4, 1) + 1e-10).log()).float().mean()"),
        (
            "unknown",
            "target = (x.half() * 0 + 1e-10).float()\nloss = (model(x) - (target + 0 * model(x)).log()).mean()",
        ),
        (None, "loss = model(x).square().mean()"),
    ],
)
def test_the_verdict_comes_first_everywhere(tmp_path, cli, cause, body):
    setup = "batches = torch.randn(9, 6, 4)\nbatches.numpy()[4, 2] = float('nan')"
    run = loop(tmp_path, body + STEP, setup, steps=8)[1]
    page = json.loads(re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text())[1])
    assert (run.stored["verdict"] or {}).get("cause") == cause
    if cause:
        heading = page["verdict"]["heading"].removeprefix("Verdict:")
        facts = " ".join(f"{label} {text}" for label, text in page["verdict"]["facts"])
        for printed in (run.err, cli("explain", tmp_path)):
            assert " ".join(printed.split()).startswith(f"nanbench's verdict:{heading} {facts}")


def test_an_overflow_after_the_loss_has_blown_up_is_divergence_and_is_not_mended(tmp_path):
    text = """
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(32, 32), nn.SiLU())), nn.Linear(32, 4))
    optimiser = torch.optim.Adam(model.parameters(), 1.0)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimiser, 0.001, total_iters=10)
    for step in range(60):
        x = torch.randn(16, 32)
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
        optimiser.zero_grad(); loss.backward(); optimiser.step(); warm_up.step()
    print(loss.item())
    """
    run = script(tmp_path, text, mend=True)[1]
    assert (run.out, run.stored["verdict"]["cause"], run.stored["changes"]) == ("nan\n", "divergence", [])
    assert "nonfinite" not in [each["kind"] for each in run.findings]


FOLDS = """
def fold(too_fast, overflows_at=None):
    model = nn.Linear(8, 8)
    optimiser = torch.optim.Adam(model.parameters())
    for step in range(520):
        optimiser.param_groups[0]["lr"] = 3 if step in too_fast else 0.05
        x = torch.randn(32, 8)
        with torch.autocast("cpu", torch.float16):
            y = model(x * 1e6 ** (step == overflows_at))
        loss = (y.float() - x - 0.3 * torch.randn(32, 8)).abs().mean()
        optimiser.zero_grad(); loss.backward(); optimiser.step()
"""


@pytest.mark.parametrize(
    ("folds", "cause", "kinds"),
    [
        ("fold(range(100, 999))", "divergence", ["diverged"]),
        ("fold(range(100, 230))", None, []),
        ("fold(range(100, 230), overflows_at=510)", "precision", ["nonfinite"]),
        ("fold(range(300, 999)); fold(range(100, 230))", "divergence", ["diverged"]),
    ],
)
def test_a_loss_that_came_back_gives_no_verdict_and_hides_no_other(tmp_path, folds, cause, kinds):
    run = script(tmp_path, FOLDS + folds)[1]
    assert ((run.stored["verdict"] or {}).get("cause"), [each["kind"] for each in run.findings]) == (cause, kinds)
    assert len(run.stored["notes"]) == (cause != "divergence")
    assert all(each["fails_in_fp32"] is None for each in run.findings if each["kind"] == "diverged")


def test_healthy_samples_are_not_offered_up_and_a_scale_is_not_advised_without_a_scaler(tmp_path):
    body = HALF + "y = model(x)\nloss = (y.float() * torch.tensor([1e6, 1, 1, 1, 1, 1])[:, None]).square().mean()"
    (finding,) = loop(tmp_path, body + "\nloss.backward()", steps=1)[1].findings
    assert not {"leave_out_samples", "lower_loss_scale"} & {cure["kind"] for cure in finding["cures"]}
    assert finding["cures"][-1]["precision"] == "bf16" and "loss scale" not in finding["advice"]


def test_a_batch_of_its_own_class_names_its_clip_by_id(tmp_path):
    text = """
    class Padded:
        def __init__(self, clips):
            self._keys, self.id = ["id", "sig"], [each["id"] for each in clips]
            self.sig = torch.zeros(len(clips), 4)
            for row, each in enumerate(clips): self.sig[row] = each["sig"]
    clips = [{"id": f"utt{number}", "sig": torch.randn(4)} for number in range(16)]
    clips[13]["sig"].numpy()[0] = float("nan")
    model = nn.Linear(4, 4)
    for batch in torch.utils.data.DataLoader(clips, 4, collate_fn=Padded):
        model(batch.sig).square().mean().backward()
    """
    assert found(script(tmp_path, text)[1], "samples", "stage") == [(["utt13"], "input")]


def failure(step, stage="forward", kind="nonfinite", was_mended=False, **known):
    return Finding(step, kind, stage, Diagnosis(False, "fp16", "Why.", "forward", **known), was_mended=was_mended)


@pytest.mark.parametrize(
    ("findings", "cause", "accounted_for"),
    [
        ([failure(1, fails_in_fp32=False), failure(2, fails_in_fp32=False)], "precision", [0, 1]),
        ([failure(1, fails_in_fp32=True), failure(2, fails_in_fp32=False)], "code", [0]),
        ([failure(1, was_mended=True, fails_in_fp32=False), failure(2, "input")], "data", [1]),
        ([failure(1, kind="diverged"), failure(2, fails_in_fp32=False), failure(3, "input")], "divergence", [0, 1]),
        ([failure(1), failure(2)], "unknown", [0]),
    ],
)
def test_the_first_trouble_that_was_not_mended_decides(findings, cause, accounted_for):
    verdict = verdict_on(findings)
    assert (verdict.cause, verdict.findings) == (cause, accounted_for)


def test_a_clip_that_hides_an_overflow_is_to_be_guarded_and_not_given_a_lower_scale():
    remedy = LowerLossScale(512)
    finding = failure(1, "clip", fails_in_fp32=False, cures=[remedy], remedies=[str(remedy)], advice="Skip it.")
    assert verdict_on([finding]).next_step == "Skip it."
