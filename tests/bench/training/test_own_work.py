"""A run destroys nothing, goes on only from its own work, and tells nothing of the machine's folders."""

import json
import shutil

import pytest
import torch
from own_files import MODEL, passes, write_toy

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.privacy import public
from nanbench.bench.training import post_mortem, run


@pytest.fixture(autouse=True)
def _toy(tmp_path, monkeypatch):
    write_toy(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(cli, small_corpus):
    return lambda *more, fails=False: cli("train", "toy", "--data", small_corpus, "--out", "run", *more, fails=fails)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def kill_before_scoring(toy, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(run, "evaluate", lambda *_: 1 / 0)
        toy("--checkpoint-seconds", 0)


@pytest.mark.parametrize(
    "name", ["model.pt", "record.json", "checkpoints/best.pt", "checkpoints/update-5.pt", "samples/test/a.wav"]
)
def test_a_file_of_the_users_is_never_overwritten(toy, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_bytes(b"weeks of work")
    assert "run" in toy(fails=True)
    assert contents(tmp_path / "run") == {path: b"weeks of work"}


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("has_claim", [True, False])
def test_a_folder_serves_its_own_run_and_no_other(toy, tmp_path, monkeypatch, is_finished, has_claim):
    toy() if is_finished else kill_before_scoring(toy, monkeypatch)
    if not has_claim:  # as an earlier release left it
        (tmp_path / "run/.run.json").unlink()
    before = contents(tmp_path / "run")
    toy("--seed", 1, fails=True)
    assert contents(tmp_path / "run") == before
    assert "after 6 updates" in toy() and passes(tmp_path) == 6


def test_a_run_whose_record_was_deleted_is_trained_again(toy, tmp_path):
    toy()
    for name in ("record.json", ".run.json"):
        (tmp_path / "run" / name).unlink()
    toy()
    assert passes(tmp_path) == 12


@pytest.mark.parametrize("edited", ["model.py", "layers.py"])
def test_a_killed_run_does_not_go_on_with_other_code_unless_told_to(toy, tmp_path, monkeypatch, edited):
    write_toy(tmp_path, MODEL + "\ndef unused():\n    import layers\n")
    (tmp_path / "recipes/toy/layers.py").write_text("gain = 1\n")
    kill_before_scoring(toy, monkeypatch)
    path, code = tmp_path / "recipes/toy" / edited, RunSpec.of("toy").code
    path.write_text(path.read_text() + "\n# a comment\n")
    assert RunSpec.of("toy").code == code
    path.write_text(path.read_text() + "gain = 2\n")
    assert "stale" in toy(fails=True)
    toy("--keep-stale")
    assert passes(tmp_path) == 6


def test_a_record_names_no_folder_of_the_users(train, tmp_path, monkeypatch):
    (library := tmp_path / "src/private project").mkdir(parents=True)
    (library / "own_layers.py").write_text("def squash(x):\n    return (x * 0).log()\n")
    monkeypatch.syspath_prepend(library)
    write_toy(tmp_path, "import own_layers" + MODEL.replace("features.mT", "own_layers.squash(features.mT)"))
    record = train("toy", updates=1)
    assert record["diagnosis"]["location"] == "own_layers.py:2" and "private" not in json.dumps(record)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/a b/conf/asr.yaml", "asr.yaml"),
        (["~/exp/best.pth:encoder:encoder"], ["best.pth:encoder:encoder"]),
        ("../secret/model", "model"),
        ("see /home/a/x.py:3, then 1/2", "see x.py:3, then 1/2"),
        ("facebook/wav2vec2-base-960h", "facebook/wav2vec2-base-960h"),
    ],
)
def test_a_published_setting_keeps_only_the_last_name_of_a_path(value, shown):
    assert public({"overrides": {"key": value}}) == {"overrides": {"key": shown}}


def test_a_diverged_run_is_recorded_when_its_diagnosis_does_not_fit(train, tmp_path, monkeypatch):
    write_toy(tmp_path, MODEL.replace(".tanh()", ".mul(0).log()"))
    monkeypatch.setattr(post_mortem.Incident, "of", lambda *_: torch.empty(2**50))
    record = train("toy", updates=1)
    assert record["outcome"] == "diverged" and "memory" in record["diagnosis"]["explanation"]


BRIEF = ["--size", "quick", "--set", "pretraining.share=0.5", "--set", "pretraining.batches.seconds=2"]


def test_a_cell_that_shares_a_pretraining_ends_as_if_it_had_run_it(train, tmp_path, monkeypatch):
    def losses(record):
        return record["key"], record["curves"], record["held_out_curve"], record["scores"]

    def updates_of(*arguments, **options):
        calls, update = [], run.Trainer._attempt
        with monkeypatch.context() as patched:
            patched.setattr(run.Trainer, "_attempt", lambda self: calls.append(1) or update(self))
            return train("w2v2_conformer", *BRIEF, *arguments, updates=4, **options), len(calls)

    first, _ = updates_of(out="first")
    alone, all_updates = updates_of("--variant", "lower_lr_asr", out="alone")
    shared, own_updates = updates_of("--variant", "lower_lr_asr", "--pretrained", tmp_path / "first", out="shared")
    assert losses(shared) == losses(alone) != losses(first) and (all_updates, own_updates) == (4, 2)
    assert torch.load(tmp_path / "first/pretrained.pt")["history"]["updates"] == 2
    with pytest.raises(AssertionError, match="not this run's"):
        updates_of("--seed", 1, "--pretrained", tmp_path / "first", out="other")


ESPNET = {
    "encoder": "transformer",
    "encoder_conf": {"output_size": 16, "attention_heads": 2, "linear_units": 16, "num_blocks": 1},
    "model_conf": {"ctc_weight": 1.0},
    "optim": "adam",
    "batch_bins": 1000,
}


def test_espnets_init_param_is_loaded_and_its_file_counts_as_code(train, cli, small_corpus, tmp_path):
    def trained(config, *more, out):
        (tmp_path / "asr.yaml").write_text(json.dumps(ESPNET | config))
        record = train("espnet_conformer", "--set", f"model.config={tmp_path}/asr.yaml", *more, out=out, updates=1)
        weights = torch.load(tmp_path / out / "model.pt")["weights"]
        return record, {name.removeprefix("espnet."): value for name, value in weights.items()}

    _, theirs = trained({}, "--seed", 1, out="theirs")
    torch.save(theirs, tmp_path / "theirs.pth")
    frozen = {"init_param": [f"{tmp_path}/theirs.pth:encoder:encoder"], "freeze_param": ["encoder"]}
    record, mine = trained(frozen, out="mine")
    assert all(torch.equal(mine[name], theirs[name]) for name in theirs if name.startswith("encoder"))
    assert not torch.equal(mine["ctc.ctc_lo.weight"], theirs["ctc.ctc_lo.weight"])
    assert str(tmp_path) not in json.dumps(record)
    assert "agree" in cli("reproduce", "mine", "--data", small_corpus, "--out", "again")
    shutil.copy(tmp_path / "mine/model.pt", tmp_path / "theirs.pth")
    with pytest.raises(AssertionError, match="stale"):
        trained(frozen, out="mine")
    with pytest.raises(AssertionError, match="changes no weight"):
        trained(frozen, out="third")


@pytest.mark.parametrize("extra", [{"init_param": ["absent.pth"]}, {"use_adapter": True}, {"encoder_config": {"a": 1}}])
def test_an_espnet_key_that_cannot_be_honoured_is_refused(cli, small_corpus, tmp_path, extra):
    (tmp_path / "asr.yaml").write_text(json.dumps(ESPNET | extra))
    said = cli(
        "train",
        "espnet_conformer",
        "--data",
        small_corpus,
        "--out",
        "run",
        "--set",
        "model.config=asr.yaml",
        fails=True,
    )
    assert "asr.yaml" in said and next(iter(extra)) in said


def test_the_config_that_espnet_saves_beside_a_model_is_accepted():
    from espnet2.tasks.asr import ASRTask

    from nanbench.bench.config.espnet_configs import honoured

    saved = vars(ASRTask.get_parser().parse_args([])) | {"encoder": "conformer"}
    assert honoured(saved, "config.yaml")["encoder"] == "conformer"
