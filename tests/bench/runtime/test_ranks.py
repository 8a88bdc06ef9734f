"""Real processes, which talk through gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

pytestmark = pytest.mark.slow

# A sound of more than `longest` samples takes the root of a negative number, in the one rank that gets it.
MODEL = """
import os
import torch
import nanbench

class Settings(nanbench.Settings):
    longest: int = 10**9

class Model(nanbench.CtcSystem):
    Config = Settings

    def __init__(self, config, task):
        super().__init__(config, task)
        self.longest, self.head = config.longest, torch.nn.Linear(640, task.vocabulary)

    def ctc_log_probs(self, batch):
        return self.head(batch["sound"].unfold(1, 640, 640)).log_softmax(-1), batch["samples"] // 640

    def losses(self, batch, step):
        room = (self.longest - batch["samples"].max()).float().sqrt()
        with open(f"rank-{os.environ.get('RANK')}.txt", "a") as seen:
            print(bool(room.isnan()), file=seen)
        yield nanbench.Loss(-self.ctc_log_probs(batch)[0][..., 0].mean() * room.clamp(max=1))
"""
RECIPE = """
about: A toy
settings: {system: model.py, optimiser: {learning_rate: 1.0e-3}, batches: {seconds: 0.1, accumulate: 2}}
sizes: {tiny: {updates: 30, decoding: {utterances: 1, beam: 1}}}
variants: {reported: {about: As it is}}
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "recipes/toy").mkdir(parents=True)
    (tmp_path / "recipes/toy/model.py").write_text(MODEL)
    (tmp_path / "recipes/toy/recipe.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)


def start_ranks(*arguments):
    """Without torchrun, which would end the survivor itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "nanbench", "train", *map(str, arguments)]
    environments = [os.environ | meeting | {"WORLD_SIZE": "2", "RANK": str(rank)} for rank in range(2)]
    return [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in environments]


def finish(ranks):
    try:
        return [(rank.communicate(timeout=180)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def timeless(folder):
    record = json.loads((folder / "record.json").read_text())
    return {name: record[name] for name in ("outcome", "updates", "skipped_updates", "first_nonfinite_update")}, record


def test_two_processes_under_torchrun_match_one_that_accumulates(small_corpus, tmp_path, cli):
    """Speech2C has no batch statistics, but has dropout, LayerDrop, two stages, and labels that one rank must make."""
    sets = ["model.layer_drop=0.3", "decoding.utterances=1", "decoding.beam=1", "pretraining.share=0.5"]
    sets += [f"{stage}batches.{key}" for stage in ("", "pretraining.") for key in ("seconds=2", "accumulate=3")]
    # Adam would blow up the rounding of a gradient that is zero in theory.
    sets += [f"{stage}optimiser.epsilon=0.1" for stage in ("", "pretraining.")]
    arguments = ["train", "speech2c", "--data", small_corpus, "--updates", "6", *(f"--set={each}" for each in sets)]
    command = [sys.executable, "-m", "nanbench", *arguments, "--out", tmp_path / "two", "--processes", "2"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    cli(*arguments, "--out", tmp_path / "one")
    (_, one), (_, two) = timeless(tmp_path / "one"), timeless(tmp_path / "two")
    assert (two["processes"], two["hardware"], two["key"]) == (2, f"2 × {one['hardware']}", one["key"])
    for name in ("loss", "gradient_norm", "activation"):
        assert two["curves"][name] == pytest.approx(one["curves"][name], rel=1e-4)
    weights = [torch.load(tmp_path / name / "model.pt")["weights"] for name in ("one", "two")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_a_nan_on_one_rank_is_skipped_by_both_and_ends_both_as_it_ends_one(toy, small_corpus, tmp_path, cli):
    from nanbench.bench.corpora.store import Corpus

    longest = sorted(Corpus(small_corpus).train.samples)[-4]
    arguments = ["toy", "--data", small_corpus, "--set", f"model.longest={longest}", "--set", "scaler.floor=5000"]
    assert [status for _, status in finish(start_ranks(*arguments, "--out", "two"))] == [0, 0]
    seen = [(tmp_path / f"rank-{rank}.txt").read_text().split() for rank in range(2)]
    assert any(mine != theirs for mine, theirs in zip(*seen, strict=False))
    cli("train", *arguments, "--out", "one")
    (one, _), (two, record) = timeless(tmp_path / "one"), timeless(tmp_path / "two")
    assert two == one and two["outcome"] == "diverged" and two["updates"] > 0
    assert record["diagnosis"]["op"] == "sqrt"


def test_a_killed_rank_ends_the_other_with_a_plain_message(toy, small_corpus, tmp_path):
    ranks = start_ranks("toy", "--data", small_corpus, "--out", "run", "--updates", 10**6, "--checkpoint-seconds", 0)
    while not list(tmp_path.glob("run/checkpoint-*.pt")) and all(rank.poll() is None for rank in ranks):
        time.sleep(0.05)
    ranks[1].kill()
    message, status = finish(ranks)[0]
    assert status == 1 and "lost contact with another process" in message and "Traceback" not in message
    assert list(tmp_path.glob("run/checkpoint-*.pt")) and not (tmp_path / "run/record.json").exists()


def test_batch_statistics_are_shared_and_a_rank_without_a_batch_keeps_in_step(small_corpus, tmp_path, train):
    alone = train("avec_ao", "--variant", "fixed", out="one")
    sets = [f"--set={key}={json.dumps(value)}" for key, value in alone["overrides"].items()]
    ended = finish(
        start_ranks("avec_ao", "--variant", "fixed", "--data", small_corpus, "--out", tmp_path / "two", *sets)
    )
    assert "only 1 of 2 processes get a batch" in ended[0][0]
    weights = [torch.load(tmp_path / name / "model.pt")["weights"] for name in ("one", "two")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_ddp_sums_a_half_models_two_phases_as_one_process_does(small_corpus, tmp_path, train):
    """MIR-GAN's batch statistics are each batch's own, so the losses and gradients agree."""
    arguments = ["mirgan", "--precision", "fp16", "--set", "batches.accumulate=2", "--set", "optimiser.epsilon=0.1"]
    alone = train(*arguments, out="one", updates=2)
    sets = [f"--set={key}={json.dumps(value)}" for key, value in alone["overrides"].items()]
    ended = finish(start_ranks(*arguments, "--data", small_corpus, "--out", tmp_path / "two", *sets))
    assert [status for _, status in ended] == [0, 0], ended
    for name in ("loss", "gradient_norm"):
        assert timeless(tmp_path / "two")[1]["curves"][name] == pytest.approx(alone["curves"][name], rel=2e-3)
