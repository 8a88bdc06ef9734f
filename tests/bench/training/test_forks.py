"""Held-out checks and forks, on real but very short runs."""

import json
import shutil

import pytest
import torch

from nanbench.bench.training import loop

# So steep that the scores overflow within seconds. Such a run has not learned, which a fork's arithmetic does not need.
STEEP = ("--size", "quick", "--precision", "fp16", "--stress", 400, "--set", "pretraining=null")
STEEP += ("--set", "schedule.warmup=1", "--set", "held_out_every=10")
BRIEF = ("--size", "quick", "--variant", "fixed", "--set", "held_out_every=2")


@pytest.fixture
def fork(cli, small_corpus, tmp_path):
    def run(recipe, *arguments, parent="run", out="fork", data=small_corpus, fails=False):
        command = ("train", recipe, "--data", data, "--from", tmp_path / parent, "--out", tmp_path / out)
        printed = cli(*command, *arguments, fails=fails)
        return printed if fails else json.loads((tmp_path / out / "record.json").read_text())

    return run


def weights(folder):
    return torch.load(folder / "model.pt")["weights"]


def tail(record, since):
    points = zip(*record["curves"].values(), strict=True)
    return [point for point in points if point[0] > since], [at for at in record["held_out_curve"] if at[0] >= since]


def test_a_run_checks_its_held_out_loss_and_keeps_the_best_and_the_recent(train, tmp_path):
    record = train("avec_ao", *BRIEF, updates=10)
    assert [update for update, _ in record["held_out_curve"]] == [0, 2, 4, 6, 8, 10]
    assert record["learned"] is False and record["parent"] is None
    best = min(record["held_out_curve"], key=lambda check: check[1])[0]
    kept = tmp_path / "run/checkpoints"
    assert {path.name for path in kept.iterdir()} == {"best.pt", *(f"update-{n}.pt" for n in (best, 6, 8, 10))}
    assert (kept / "best.pt").resolve().name == f"update-{best}.pt"


def test_checks_do_not_disturb_a_run(train, tmp_path):
    train("avec_ao", *BRIEF, updates=5)
    train("avec_ao", *BRIEF[:-2], updates=5, out="unchecked")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unchecked"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_unchanged_fork_fails_at_the_same_update_as_its_parent_and_one_in_fp32_goes_on(train, fork):
    parent = train("w2v2_conformer", *STEEP, updates=200)
    assert parent["outcome"] == "diverged" and 10 < parent["updates"] < 190
    same = fork("w2v2_conformer")
    start = same["parent"]["update"]
    assert same["parent"]["key"] == parent["key"] and 0 <= start <= parent["updates"] - 10
    assert (same["updates"], same["reason"]) == (parent["updates"], parent["reason"])
    assert tail(same, start) == tail(parent, start)

    wide = fork("w2v2_conformer", "--precision", "fp32", "--set", f"stop_at={parent['updates'] + 10}", out="wide")
    assert wide["outcome"] != "diverged" and wide["updates"] == parent["updates"] + 10
    assert wide["held_out_curve"][0] == tail(parent, start)[1][0]


def test_a_run_that_keeps_some_weights_in_fp32_forks_into_one_that_does_not(train, fork, tmp_path):
    train("w2v2_conformer", *BRIEF, "--precision", "bf16", "--set", "pretraining=null", updates=4)
    fork("w2v2_conformer", "--variant", "reported", "--precision", "fp32", "--at", 2, "--stress", 1e-9)
    before = torch.load(tmp_path / "run/checkpoints/update-2.pt")["model"]
    after = weights(tmp_path / "fork")
    for name in (name for name in before if name.endswith(("weight", "bias"))):
        torch.testing.assert_close(after[name], before[name].float(), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("killed", ["parent", "fork"])
@pytest.mark.slow
def test_a_run_or_a_fork_that_is_killed_resumes_bit_for_bit(train, fork, monkeypatch, capsys, killed):
    def run(out):
        if killed == "parent":
            return train("w2v2_conformer", *STEEP, "--checkpoint-seconds", 0, updates=200, out=out)
        return fork("w2v2_conformer", "--variant", "fixed", "--set", "stop_at=60", "--checkpoint-seconds", 0, out=out)

    if killed == "fork":
        train("w2v2_conformer", *STEEP, updates=200)
    whole, attempt, attempts = run("whole"), loop.Trainer._attempt, []

    def dying(trainer):
        attempts.append(trainer.history.updates)
        if len(attempts) == 8:
            raise SystemError
        return attempt(trainer)

    monkeypatch.setattr(loop.Trainer, "_attempt", dying)
    with pytest.raises(SystemError):
        run("cut")
    resumed = run("cut")
    assert attempts[8] == attempts[7] > attempts[0], "it went on from where it was"
    assert [resumed[name] == whole[name] for name in ("updates", "curves", "held_out_curve", "key")] == [True] * 4


def test_a_fork_whose_parent_is_missing_or_different_is_refused_by_name(train, fork, small_corpus, tmp_path):
    assert "absent: no record.json here" in fork("avec_ao", parent="absent", fails=True)
    train("avec_ao", *BRIEF, updates=6)
    for arguments, words in (
        (["avec_vo"], "run: its recipe is avec_ao"),
        (["avec_ao", "--size", "tiny"], "run: its size is quick"),
        (["avec_ao", "--variant", "no_patches"], '"no_patches" changes what the weights mean'),
        (["avec_ao", "--at", 3], "has no checkpoint of update 3"),
        (["avec_ao", "--set", "model.sound_channels=4"], "run: its model is not this one"),
    ):
        assert words in fork(*arguments, fails=True)
    assert "holds the parent itself" in fork("avec_ao", out="run", fails=True)

    other = shutil.copytree(small_corpus, tmp_path / "other")
    summary = json.loads((other / "summary.json").read_text())
    (other / "summary.json").write_text(json.dumps(summary | {"fingerprint": "0" * 16}))
    assert "run: was trained on other data" in fork("avec_ao", data=other, fails=True)

    train("avec_ao", *BRIEF, "--seed", 1, updates=6, out="sibling")
    shutil.copy(tmp_path / "sibling/checkpoints/update-4.pt", tmp_path / "run/checkpoints")
    assert "update-4.pt: is of another run" in fork("avec_ao", fails=True)
