import json

import pytest
import torch

from nanbench.bench.corpora.store import Corpus


@pytest.fixture
def checkpoint(tmp_path):
    """A small random wav2vec 2.0, saved as the hub's are. In its second layer one unit is always 100,000."""
    import transformers as hub

    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJ"]
    (tmp_path / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    model = hub.Wav2Vec2ForCTC(hub.Wav2Vec2Config(vocab_size=len(letters), conv_dim=[8] * 7, **sizes)).eval()
    model.wav2vec2.encoder.layers[1].feed_forward.intermediate_dense.bias.data[0] = 1e5
    processor = hub.Wav2Vec2Processor(hub.Wav2Vec2FeatureExtractor(), hub.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"))
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model", model, processor


def test_an_overflow_is_forecast_in_its_layer_and_met_in_fp16_alone(cli, checkpoint, small_corpus, tmp_path):
    import jiwer

    (folder, model, processor), test = checkpoint, Corpus(small_corpus).test
    printed = cli("pretrained", folder, "--data", small_corpus, "--out", tmp_path / "out")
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

    again = ["--data", small_corpus, "--out", tmp_path / "out"]
    assert cli("pretrained", folder, *again) == printed
    assert "of another model, data or machine" in cli("pretrained", folder, *again, "--utterances", 1, fails=True)
    assert "cannot be loaded as a CTC model" in cli("pretrained", small_corpus, *again, fails=True)


def test_a_measurement_made_in_pieces_is_the_one_made_at_once(cli, checkpoint, small_corpus, tmp_path, monkeypatch):
    def measure(out, *limit):
        cli("pretrained", checkpoint[0], "--data", small_corpus, "--out", tmp_path / out, *limit)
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
