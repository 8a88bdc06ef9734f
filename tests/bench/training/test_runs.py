import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jiwer
import pytest
import soundfile
import torch
from small_runs import FROM_SCRATCH, batch_of, trainer_of

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.corpora.text import normalise
from nanbench.bench.models.system import Step
from nanbench.bench.records import Record

ROOT = Path(__file__).parents[3]
WHOLE_CLIPS = ["--set", "batches.joined=0", "--set", "decoding.utterances=null"]
RECORD_KEYS = """format protocol recipe variant precision size stress seed corpus parameters outcome updates
    nonfinite_losses skipped_updates first_nonfinite_update final_loss wer audio_seconds_per_second peak_memory_mb
    emulated hardware config versions commit data curves scores"""


@pytest.mark.parametrize(
    ("recipe", "variant"), [(name, variant) for name in FROM_SCRATCH for variant in find_recipe(name)[1].variants]
)
@pytest.mark.slow
def test_every_variant_trains_in_every_precision_from_paired_seeds(small_corpus, tmp_path, recipe, variant):
    pretrains = RunSpec.of(recipe, variant).config.pretraining is not None
    losses = {}
    for precision in PRECISIONS:
        trainer = trainer_of(
            small_corpus, recipe, variant, precision, **({"pretraining.share": 0.5} if pretrains else {})
        )
        reason = trainer.train(tmp_path / "checkpoint.pt", 1e9)
        if reason or trainer.history.nonfinite_losses:
            assert recipe in ("avec_ao", "avec_av") and variant in ("reported", "adamw") and precision == "fp16"
        else:
            assert trainer.history.updates == 2
            losses[precision] = trainer.history.points[0]["loss"]
    assert all(loss == pytest.approx(losses["fp32"], rel=0.1) for loss in losses.values())


@pytest.mark.slow
def test_a_finished_run_has_every_promised_key_and_transcripts_that_score_alike(train, cli, tmp_path):
    record = train(
        "avec_ao",
        "--variant",
        "fixed",
        "--precision",
        "fp16",
        "--set",
        "decoding.babble_db=[-5]",
        *WHOLE_CLIPS,
        updates=60,
    )
    assert set(RECORD_KEYS.split()) <= set(record)
    assert (record["outcome"], record["updates"], record["emulated"], record["nonfinite_losses"]) == (
        "finished",
        60,
        True,
        0,
    )
    assert record["skipped_updates"] > 0 and record["first_nonfinite_update"] is None, "the scaler's skips are no fault"
    assert {score["condition"] for score in record["scores"]} == {"clean", "babble -5 dB"}
    assert (tmp_path / "run/record.json").stat().st_size < 8000 and not list((tmp_path / "run").glob("checkpoint-*"))
    texts = [tmp_path / "run/transcripts" / name for name in ("test-reference.txt", "test-clean-beam.txt")]
    assert json.loads(cli("score", *texts, "--json"))["wer"] == pytest.approx(record["wer"])


@pytest.mark.slow
def test_a_diverged_run_is_a_result_with_its_diagnosis(train, cli, tmp_path):
    record = train("avec_ao", "--precision", "fp16", updates=20)
    assert (record["outcome"], record["wer"]) == ("diverged", None)
    assert 0 < record["nonfinite_losses"] <= record["skipped_updates"]
    assert record["first_nonfinite_update"] <= record["updates"] + 1
    cause = record["diagnosis"]
    assert (cause["op"], cause["fails_in_fp32"]) == ("add_", False)
    assert re.fullmatch(r"nanbench/bench/models/attention.py:\d+", cause["location"]) and "twin" in cause["remedies"][0]
    of_incident = cli("explain", tmp_path / "run").replace(f"{ROOT}/src/", "")
    assert of_incident == cli("explain", tmp_path / "run/record.json")
    assert "past fp16's limit" in cli("explain", tmp_path / "run/incident")


def test_a_run_that_learns_nothing_is_stalled(train):
    assert train("avec_ao", "--stress", "1e-6")["outcome"] == "stalled"


@pytest.mark.parametrize(("variant", "rollbacks"), [("reported", 0), ("rollback", 3), ("zero_nonfinite", 0)])
def test_no_remedy_turns_a_hopeless_run_into_a_finished_one(small_corpus, tmp_path, variant, rollbacks):
    trainer = trainer_of(
        small_corpus, "voicebox", variant, "fp16", stress=1e5, updates=80, **{"scaler.floor": 1, "model.layers": 1}
    )
    assert trainer.train(tmp_path / "checkpoint.pt", 1e9)
    assert trainer.history.rollbacks == rollbacks
    assert (trainer.history.skipped_updates == 0) == (variant == "zero_nonfinite")


def test_accumulating_two_batches_takes_the_step_of_their_mean_gradient(small_corpus):
    quiet = {"model.dropout": 0, "model.masks.finetuning": 0, "model.masks.channels": 0}
    whole, norms = batch_of(8000, 8000), []
    for batches in ([whole], [{name: value[row : row + 1] for name, value in whole.items()} for row in range(2)]):
        updater = trainer_of(small_corpus, "speech2c", **quiet).updater
        result = updater.update(batches, Step(False, 0), 1e-3, 0)
        norms.append((result.loss, result.gradient_norm))
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def timeless(record):
    return {key: value for key, value in record.items() if not re.search("second|memory|busy|commit", key)}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "precision"), [("avec_ao", "fp32"), ("w2v2_conformer", "fp16")])
def test_a_repeated_run_and_a_killed_and_resumed_one_match_bit_for_bit(small_corpus, tmp_path, cli, recipe, precision):
    arguments = [
        "train",
        recipe,
        "--data",
        small_corpus,
        "--precision",
        precision,
        "--variant",
        "fixed",
        "--updates",
        24,
    ]
    arguments += ["--set", "batches.seconds=3", "--set", "decoding.babble_db=[]"]
    out = tmp_path / "killed"
    command = [sys.executable, "-m", "nanbench", *map(str, arguments), "--out", out, "--checkpoint-seconds", "0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not list(out.glob("checkpoint-*.pt")):
            assert process.poll() is None
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGKILL)
    assert not (out / "record.json").exists()
    assert 0 < torch.load(next(out.glob("checkpoint-*.pt")))["history"]["updates"] < 24

    results = []
    for name in ("killed", "first", "second"):
        cli(*arguments, "--out", tmp_path / name)
        record = json.loads((tmp_path / name / "record.json").read_text())
        results.append((timeless(record), torch.load(tmp_path / name / "model.pt")["weights"]))
    for record, weights in results[1:]:
        assert record == results[0][0]
        torch.testing.assert_close(weights, results[0][1], rtol=0, atol=0)


def test_a_checkpoint_after_pretraining_resumes_the_second_stage_exactly(small_corpus, tmp_path):
    def trainer():
        return trainer_of(small_corpus, "speech2c", precision="bf16", updates=5, **{"pretraining.share": 0.4})

    straight, stopped, resumed = trainer(), trainer(), trainer()
    straight.train(tmp_path / "unused.pt", 1e9)
    attempt = stopped._attempt
    stopped._attempt = lambda: "stopped" if stopped.history.updates == 3 else attempt()
    stopped.train(tmp_path / "checkpoint.pt", 0)
    resumed.train(tmp_path / "checkpoint.pt", 1e9)
    torch.testing.assert_close(resumed.updater.master.weights, straight.updater.master.weights, rtol=0, atol=0)


@pytest.mark.slow
def test_voicebox_trains_its_own_judge_and_writes_four_wers_and_its_samples(train, tmp_path):
    record = train("voicebox")
    assert [score["reading"] for score in record["scores"] if score["split"] == "test"] == [
        "samples",
        "floor",
        "chance",
        "real",
    ]
    assert (record["teacher"]["recipe"], record["teacher"]["updates"]) == ("avec_ao", 5), "it shrinks with the budget"
    waves = list((tmp_path / "run/samples/test").glob("*.wav"))
    assert len(waves) == 2 and soundfile.info(waves[0]).samplerate == 16000
    assert train("voicebox", "--variant", "unconditional", out="other")["wer"] is None


@pytest.mark.slow
def test_statistics_kept_with_the_targets_are_those_that_a_cell_would_measure(train, tmp_path):
    recipe = ["voicebox", "--set", "labels.teacher.updates=3"]
    kept = train(*recipe, out="kept")
    path = tmp_path / "kept/targets/targets.pt"
    saved = torch.load(path)
    assert saved.pop("measured")["voicebox"]["mean"].any()
    torch.save(saved, path)
    assert train(*recipe, "--targets", path.parent, out="afresh")["curves"] == kept["curves"]


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        ("speech2c", ["--variant", "better_labels", "--set", "labels.teacher.updates=2"]),
        ("mirgan", ["--precision", "fp16", "--set", "model.ctc_weight=0", "--set", "units.kind=unigram"]),
        ("avec_av", ["--set", "units.kind=bpe"]),
        ("w2v2_conformer", ["--size", "tiny_waveform", "--precision", "fp16", "--set", "pretraining.share=0.4"]),
    ],
)
@pytest.mark.slow
def test_labels_and_subwords_are_made_on_the_way_to_a_wer(train, small_corpus, tmp_path, recipe, arguments):
    record, folder = train(recipe, *arguments, "--set", "batches.joined=0"), tmp_path / "run"
    config, corpus = RunSpec.recorded(Record.read(folder / "record.json"), "").config, Corpus(small_corpus)
    said, heard = (
        dict(line.partition(" ")[::2] for line in (folder / f"transcripts/test-{name}.txt").read_text().splitlines())
        for name in ("reference", f"clean-{record['scores'][0]['reading']}")
    )
    assert said.items() <= dict(zip(corpus.test.ids, corpus.test.texts, strict=True)).items()
    assert record["wer"] == pytest.approx(
        100 * jiwer.wer(list(said.values()), [normalise(heard[name]) for name in said])
    )
    saved = torch.load(folder / "model.pt")
    assert saved["vocabulary"] == (29 if config.units.kind == "characters" else config.units.size)
    if config.labels:
        codes, lengths = torch.load(folder / "targets/targets.pt")["labels"]["train"]
        assert (lengths - torch.tensor(corpus.train.samples) // 320).abs().max() <= 1, "a code for each 20 ms"
        assert len(codes.unique()) > config.labels.clusters / 2 and record["teacher"]["updates"] == 2


@pytest.mark.slow
def test_a_users_own_espnet_config_is_built_unchanged(train, tmp_path):
    config = tmp_path / "train_asr.yaml"
    config.write_text(
        "batch_type: numel\nmax_epoch: 50\noptim: adam\nuse_amp: true\ninit: none\n"
        "encoder: transformer\nencoder_conf: {output_size: 16, linear_units: 16, num_blocks: 1, input_layer: conv2d2}\n"
        "model_conf: {ctc_weight: 1.0}\n"
    )
    record = train("espnet_conformer", "--set", f"model.config={config}")
    assert record["config"]["model"]["config"]["encoder"] == "transformer" and record["parameters"] < 20_000


def test_the_manuals_toy_recipe_trains(train, cli, tmp_path, monkeypatch):
    page = (ROOT / "docs/adding.md").read_text()
    for name, contents in re.findall(r"`(recipes/toy/[\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    monkeypatch.chdir(tmp_path)
    assert "toy:" in cli("list")
    fixed = train("toy", "--variant", "fixed", "--precision", "fp16", updates=100)
    assert fixed["updates"] == 100 and fixed["final_loss"] < 0.6 * fixed["curves"]["loss"][0]
    cause = train("toy", "--precision", "fp16", updates=100, out="reported")["diagnosis"]
    assert cause["op"] == "log" and cause["location"].startswith("recipes/toy/model.py:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["avec_a0"], 'unknown recipe "avec_a0". Did you mean "avec_a'),
        (["avec_ao", "--variant", "fixd"], 'Did you mean "fixed"?'),
        (["avec_ao", "--size", "tiyn"], 'Did you mean "tiny"?'),
        (["avec_ao", "--precision", "f16"], 'Did you mean "fp16"?'),
        (["avec_ao", "--set", "optimiser.learning_rte=1"], 'Did you mean "optimiser.learning_rate"?'),
        (["avec_ao", "--set", "optimizer.learning_rate=1"], 'Did you mean "optimiser.learning_rate"?'),
        (["avec_ao", "--set", "model.attention.msk=add"], 'Did you mean "model.attention.mask"?'),
        (["avec_ao", "--set", "model.heads=7"], "multiple of `heads`"),
        (["avec_ao", "--set", "updates"], "expected KEY=VALUE"),
        (["avec_ao", "--updates", "0"], '"updates" cannot be 0'),
        (["avec_ao", "--stress", "nan"], "stress cannot be nan"),
        (["speech2c", "--set", "world_size=32"], '"world_size" is 32, but this run has 1'),
        (["espnet_conformer", "--set", "model.config=absent.yaml"], "absent.yaml: cannot be read"),
        (["avec_ao", "--data", "nowhere"], "nowhere: no prepared corpus here"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, small_corpus, tmp_path, arguments, message):
    assert message in cli("train", "--data", small_corpus, "--out", tmp_path / "run", *arguments, fails=True)
    assert not (tmp_path / "run").exists()
