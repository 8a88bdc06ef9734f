import json
from unittest.mock import Mock

import pytest
import torch
from small_runs import small_checkpoint, with_huge_key_bias

from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.models import published


@pytest.fixture
def checkpoint(tmp_path):
    """In its second layer one unit is always 100,000."""
    return small_checkpoint(
        tmp_path / "model",
        lambda model: model.wav2vec2.encoder.layers[1].feed_forward.intermediate_dense.bias[0].fill_(1e5),
    )


@pytest.mark.slow
def test_an_overflow_is_forecast_in_its_layer_and_met_in_fp16_alone(cli, checkpoint, small_corpus, tmp_path):
    import jiwer

    (folder, model, processor), test = checkpoint, Corpus(small_corpus).test
    again = ["--data", small_corpus, "--out", tmp_path / "out", "--clips", 0, "--attention", "eager"]
    printed = cli("pretrained", folder, *again)
    assert "(-0.6 bits): addmm in wav2vec2.encoder.layers.1 feed_forward" in printed
    stored = json.loads((tmp_path / "out/pretrained.json").read_text())
    assert all(layer["layer"].startswith(("wav2vec2.", "lm_head", "dropout")) for layer in stored["layers"])
    assert {name: reading["nonfinite"] for name, reading in stored["readings"].items()} == {
        "fp32": 0,
        "bf16": 0,
        "fp16": len(test),
    }

    with torch.no_grad():
        inputs = [
            processor(audio=test.sound(at) / 32768, sampling_rate=16000, return_tensors="pt") for at in range(len(test))
        ]
        heard = [processor.batch_decode(model(**some).logits.argmax(-1))[0].lower() for some in inputs]
    assert f"| {100 * jiwer.wer(test.texts, heard):.1f} (" in printed

    assert cli("pretrained", folder, *again) == printed
    assert "of another model, data or machine" in cli("pretrained", folder, *again, "--utterances", 1, fails=True)
    assert "cannot be loaded" in cli("pretrained", small_corpus, *again, fails=True)


def test_a_measurement_made_in_pieces_is_the_one_made_at_once(cli, checkpoint, small_corpus, tmp_path, monkeypatch):
    def measure(out, *limit):
        cli("pretrained", checkpoint[0], "--data", small_corpus, "--out", tmp_path / out, "--clips", 0, *limit)
        return json.loads((tmp_path / out / "pretrained.json").read_text())

    monkeypatch.setattr("nanbench.bench.measuring.pretrained._SAVED_EVERY", 1000)
    whole = measure("whole")
    monkeypatch.setattr("nanbench.bench.measuring.pretrained._SAVED_EVERY", 1)
    part = measure("pieces", "--utterances", 2)
    assert part["utterances"] == part["readings"]["fp16"]["nonfinite"] == 2 < whole["utterances"]

    # A file may also hold one precision alone, and no revision.
    part |= {"readings": {"fp32": part["readings"]["fp32"]}, "revision": None}
    (tmp_path / "pieces/pretrained.json").write_text(json.dumps(part))
    assert measure("pieces") == whole


def test_a_key_bias_is_mended_and_stock_transformers_loads_the_result(cli, small_corpus, tmp_path):
    import transformers as hub

    folder, model, _ = small_checkpoint(tmp_path / "model", with_huge_key_bias)
    scope = ["--data", small_corpus, "--utterances", 1, "--clips", 1]
    cli("pretrained", folder, *scope, "--out", tmp_path / "out", "--save-mended", tmp_path / "mended")
    stored = json.loads((tmp_path / "out/pretrained.json").read_text())
    assert stored["idle_biases"] == [f"wav2vec2.encoder.layers.{layer}.attention.k_proj.bias" for layer in (0, 1)]
    assert [name for name, reading in stored["readings"].items() if reading["nonfinite"]] == ["fp16"]
    assert stored["gradients"]["cosines"]["fp16"] is None and stored["gradients"]["cosines"]["fp16 mended"] > 0.99
    mended, sound = hub.Wav2Vec2ForCTC.from_pretrained(tmp_path / "mended"), torch.randn(1, 4000)
    assert not mended.wav2vec2.encoder.layers[1].attention.k_proj.bias.any()
    assert torch.allclose(mended(sound).logits, model(sound).logits, atol=1e-3)
    assert "could overwrite" in cli(
        "pretrained", folder, *scope, "--out", tmp_path, "--save-mended", folder, fails=True
    )


def test_a_bare_encoder_has_headroom_and_gradients_but_no_wer(cli, small_corpus, tmp_path):
    folder, model, _ = small_checkpoint(tmp_path / "model")
    model.wav2vec2.save_pretrained(folder)
    printed = cli("pretrained", folder, "--data", small_corpus, "--utterances", 1, "--clips", 1, "--out", tmp_path)
    assert "| as published | eager | fp16 | finite | 1.000 |" in printed and "bits): " in printed


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "cannot be fetched from the hub"),
        ("gated", "is gated"),
        ("large", "weights need about"),
        ("text", 'is of the kind "bert"'),
        ("code", "needs code of its own"),
    ],
)
def test_what_cannot_be_measured_gets_one_line_and_runs_nothing(
    cli, small_corpus, tmp_path, monkeypatch, fault, message
):
    name = small_checkpoint(tmp_path / "model")[0]
    (name / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configs = {"text": {"model_type": "bert"}, "code": {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}}
    hubs_words = {"missing": "x/y is not a valid model identifier.", "gated": "You are trying to access a gated repo."}
    if fault in configs:
        (name / "config.json").write_text(json.dumps(configs[fault]))
    elif fault in hubs_words:
        name = "x/y"
        monkeypatch.setattr("transformers.AutoConfig.from_pretrained", Mock(side_effect=OSError(hubs_words[fault])))
    else:
        monkeypatch.setattr(published, "memory_bytes", lambda: 1000)
    said = cli("pretrained", name, "--data", small_corpus, "--out", tmp_path / "out", fails=True)
    assert message in said.splitlines()[-1] and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_fine_tuning_fails_as_published_and_each_cure_of_the_scores_holds(train, tmp_path):
    folder = small_checkpoint(tmp_path / "model", with_huge_key_bias)[0]
    settings = (f"model.checkpoint={folder}", "scaler.initial=1", "scaler.floor=0.1", "held_out_every=2")
    words = [part for setting in settings for part in ("--set", setting)]
    records = {
        variant: train("w2v2_finetune", "--variant", variant, "--precision", "fp16", *words, out=variant, updates=4)
        for variant, changes in find_recipe("w2v2_finetune")[1].variants.items()
        if "rounding" not in changes.set
    }
    assert [name for name, record in records.items() if record["outcome"] == "diverged"] == [
        "reported",
        "lower_lr",
        "clip",
    ]
    assert records["reported"]["diagnosis"]["remedies"][0].startswith("drop the bias")
    updates, losses = zip(*records["fixed"]["held_out_curve"], strict=True)
    assert updates == (0, 2, 4) and losses[-1] < losses[0]


def test_drift_is_how_far_the_named_weights_have_moved(train):
    rate = ["--set", "schedule={warmup: 0, decay: none}", "--set", "optimiser.learning_rate=0.001"]
    record = train(
        "avec_ao", "--set", 'drift={moved_drift: "*.query.bias"}', "--set", "optimiser.weight_decay=0", *rate, updates=1
    )
    assert record["curves"]["moved_drift"][-1] == pytest.approx(0.001, rel=0.01), "Adam's first step is its rate"


def test_a_weight_is_stuck_if_bf16s_neighbours_are_over_two_small_steps_away():
    import torch

    from nanbench.bench.measuring.pretrained import stuck_share

    # bf16's gap is 1.5e-5 from 0.002 to 0.0039, and twice that above.
    model = torch.nn.ParameterList([torch.tensor([0, 0.003, -0.005, 1.0, 300.0])])
    assert stuck_share(model) == 3 / 5
