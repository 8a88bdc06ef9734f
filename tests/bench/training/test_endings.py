"""When a run ends, and which step is blamed."""

import pytest
from own_files import MODEL, write_toy

from nanbench.bench.training import loop

# One channel's variance passes fp16's limit from the first batch.
WITH_A_NORM = MODEL.replace(
    "\n\n    def ctc_log_probs",
    """
        self.norm, self.gains = nn.BatchNorm1d(8), nn.Buffer(torch.tensor([30000.0] + [1.0] * 7)[:, None])
        self.passes = nn.Buffer(torch.zeros(()))

    def ctc_log_probs""",
).replace("import nanbench", "import nanbench, torch")
WITH_A_NORM = WITH_A_NORM.replace(
    ".to(self.dtype)).tanh()", ".to(self.dtype))\n        features = self.norm(features * self.gains)"
)
HALF = ("--precision", "fp16", "--set", "half=whole-model", "--set", "scaler.initial=1")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_infinite_running_variance_ends_no_run(train, tmp_path):
    import torch

    write_toy(tmp_path, WITH_A_NORM)
    record = train("toy", *HALF, updates=12)
    assert torch.load("run/model.pt")["weights"]["norm.running_var"].isinf().any()
    assert record["updates"] == 12 and record["wer"] is not None


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_first_failing_step_is_blamed_and_not_what_it_spoilt(train, tmp_path, monkeypatch, is_killed):
    # The fourth pass alone overflows, ahead of the norm. Training goes on, with a NaN in the running mean.
    spike = (
        "self.passes += self.training\n        features = features * (12.0 * (self.passes == 4)).half().exp()\n        "
    )
    write_toy(tmp_path, WITH_A_NORM.replace("features = self.norm", spike + "features = self.norm"))
    attempt = loop.Trainer._attempt

    def dying(trainer):
        if trainer.history.updates == 7:
            raise SystemError
        return attempt(trainer)

    if is_killed:
        with monkeypatch.context() as patch, pytest.raises(SystemError):
            patch.setattr(loop.Trainer, "_attempt", dying)
            train("toy", *HALF, "--checkpoint-seconds", 0, updates=12)
    record = train("toy", *HALF, updates=12)
    assert (record["outcome"], record["updates"], record["first_nonfinite_update"]) == ("diverged", 12, 4)
    assert (record["diagnosis"]["op"], record["diagnosis"]["phase"]) == ("exp", "forward")


@pytest.mark.parametrize(("recipe", "skipped"), [("speech2c", 1), ("avec_ao", 6)])
def test_without_a_loss_scale_fairseq_stops_at_the_first_bad_gradient_and_others_skip(train, tmp_path, recipe, skipped):
    (tmp_path / "remedies").mkdir()
    (tmp_path / "remedies/root.py").write_text(
        "def added_loss(model):\n    return sum((0 * w).sqrt().sum() for w in model.parameters())"
    )
    settings = ["--set", "scaler.initial=1", "--set", "scaler.floor=0.02"]
    record = train(recipe, "--size", "main", "--variant", "root", *settings)
    assert (record["outcome"], record["skipped_updates"]) == ("diverged", skipped)
