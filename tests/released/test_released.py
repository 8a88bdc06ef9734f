"""The two promises: programs against a release keep working, and what it stored opens."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nanbench
from nanbench.bench.analysis.speed import Speed
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.targets import load_targets
from nanbench.bench.models.building import load_model
from nanbench.bench.records import Record
from nanbench.bench.report.pretrained import Pretrained
from nanbench.cli import main


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "copy") / "e6fe39f")


@pytest.mark.parametrize("release", ["e6fe39f", "c8e195c"])
@pytest.mark.slow
def test_its_program_passes(release):
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=f"../{release}", capture_output=True, text=True, check=True
    )
    assert "holds" in done.stdout


def test_the_second_releases_checkpoint_forks_and_its_measurements_open_whole(cli):
    cli(
        "train",
        "avec_ao",
        "--data",
        "corpus",
        "--from",
        "../c8e195c/parent",
        "--at",
        30,
        "--precision",
        "bf16",
        "--out",
        "again",
    )
    assert Record.read(Path("again/record.json")).parent.update == 30
    for kind, name in ((Speed, "speed.json"), (Pretrained, "pretrained.json"), (Record, "fork/record.json")):
        stored = json.loads((path := Path("../c8e195c", name)).read_text())
        assert within(kind.read(path).model_dump(mode="json"), stored) == stored


def test_its_corpus_and_its_export_hold_the_same_clips():
    corpus, flat = Corpus(Path("corpus")), Corpus(Path("export-data"))
    assert [len(split) for split in (corpus.train, corpus.validation, corpus.test)] == [13, 1, 3]
    assert flat.test.texts == corpus.test.texts and np.array_equal(flat.test.sound(2), corpus.test.sound(2))


def within(new, old):
    """`new`, without the keys that were added since."""
    if isinstance(old, list):
        return [within(*pair) for pair in zip(new, old, strict=True)]
    return {key: within(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def test_its_records_and_incidents_open_whole(cli):
    for name in ("finished", "diverged"):
        Record.read(Path(name, "record.json")).write(Path("again.json"))
        stored, again = (json.loads(path.read_text()) for path in (Path(name, "record.json"), Path("again.json")))
        assert within(again, stored) == stored
    assert "NaN 1/1" in cli("report", "finished", "diverged", "--out", "report")
    assert "remedy 2  use bf16" in cli("explain", "diverged") and "log(0)" in cli("explain", "watched/step2")


def test_its_model_loads_and_its_cells_incident_replays_on_it():
    model = load_model(Path("finished/model.pt"))
    for part in model.modules():  # the incident is of `reported`
        if hasattr(part, "arithmetic"):
            part.arithmetic = part.arithmetic.model_copy(update={"mask": "add_in_place"})
    report = nanbench.replay("diverged", model, lambda model, batch: next(model.losses(batch, None)).total)
    assert (report.op, report.fails_in_fp32) == ("add_", False)


def test_its_targets_and_its_measured_checkpoint_open():
    spec = RunSpec.of("speech2c", overrides={"labels.clusters": 4, "units.kind": "bpe", "units.size": 32})
    targets = load_targets(spec, Corpus(Path("corpus")), Path("targets"))
    assert (targets.task.vocabulary, targets.task.labels, len(targets.labels["train"])) == (32, 4, 13)
    assert "149,522" in Pretrained.read(Path("pretrained.json")).page()


@pytest.mark.parametrize(
    ("folder", "arguments", "protocol"),
    [
        (
            "unfinished",
            "--precision fp32 --updates 400 --set model.sound.widths=[16,16,16] --set model.sound_channels=4 "
            "--set batches.seconds=6",
            3,
        ),
        (
            "unfinished-half",
            "--precision bf16 --updates 40 --set model.sound.widths=[4,4,4] --set model.sound_channels=1 "
            "--set batches.seconds=3 --set half=whole-model",
            1,
        ),
    ],
)
@pytest.mark.slow
def test_its_unfinished_runs_go_on(capsys, folder, arguments, protocol):
    """One that the corrections touch stays under the protocol in which it began."""
    history = torch.load(next(Path(folder).glob("checkpoint-*.pt")))["history"]
    common = "--variant fixed --set model.sound.blocks=[1,1,1] --set batches.joined=0 --set decoding.babble_db=[]"
    assert main(f"train avec_ao --data corpus --out {folder} {common} {arguments}".split()) == 0
    assert f"going on from update {history['updates']}" in capsys.readouterr().err
    record = Record.read(Path(folder, "record.json"))
    assert (record.updates, record.protocol) == (record.budget, protocol) and RunSpec.recorded(record, folder)
    assert record.curves["loss"][0] == pytest.approx(history["points"][0]["loss"])
