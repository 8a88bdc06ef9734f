"""Each model is healthy as built, and fails once one of its layers has grown."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import nanbench

pytestmark = pytest.mark.libraries


def transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 2)
    batch = torch.randn(3, 10, 16), torch.arange(10) >= torch.tensor([[10], [7], [4]])
    return model, lambda model, batch: model(batch[0], src_key_padding_mask=batch[1])[..., 0].mean(), batch


def torchaudio_conformer():
    import torchaudio

    model = torchaudio.models.Conformer(16, 2, 32, 2, 7, dropout=0.1)
    return (
        model,
        lambda model, batch: model(*batch)[0][..., 0].mean(),
        (torch.randn(3, 10, 16), torch.tensor([10, 7, 4])),
    )


def espnet_conformer():
    from espnet2.asr.encoder.conformer_encoder import ConformerEncoder

    model = ConformerEncoder(20, 16, 2, 32, 2, rel_pos_type="latest", macaron_style=True, cnn_module_kernel=7)
    batch = {"xs_pad": torch.randn(3, 40, 20), "ilens": torch.tensor([40, 33, 21])}
    return model, lambda model, batch: model(**batch)[0][..., 0].mean(), batch


def hugging_face_wav2vec2():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = Wav2Vec2Config(
        **sizes, conv_dim=(8,) * 7, num_conv_pos_embedding_groups=2, layerdrop=0, mask_time_length=2
    )
    model = Wav2Vec2ForCTC(config).train()
    model.gradient_checkpointing_enable()
    batch = {"input_values": torch.randn(3, 8000), "labels": torch.randint(1, 32, (3, 5))}
    return model, lambda model, batch: model(**batch).loss, batch


MODELS = [
    (transformer, "layers.1.linear1", "layers.1.linear2"),
    (torchaudio_conformer, "conformer_layers.1.ffn1.sequential.1", "conformer_layers.1.ffn1.sequential.4"),
    (espnet_conformer, "encoders.1.feed_forward.w_1", "encoders.1.feed_forward.w_2"),
    (
        hugging_face_wav2vec2,
        *(f"wav2vec2.encoder.layers.1.feed_forward.{name}_dense" for name in ("intermediate", "output")),
    ),
]


@pytest.mark.parametrize(("make", "first", "second"), MODELS)
@pytest.mark.slow
def test_a_grown_layer_is_named_and_the_healthy_model_is_not(make, first, second):
    model, loss_fn, batch = make()
    assert nanbench.diagnose(model, loss_fn, batch).ok
    assert nanbench.headroom(model, loss_fn, batch).safe
    for name in (first, second):
        model.get_submodule(name).weight.data.normal_(std=200)
    report = nanbench.diagnose(model, loss_fn, batch)
    assert (report.phase, report.module, report.fails_in_fp32) == ("forward", second, False)
    assert report.remedies[0].startswith("run ") and "use bf16" in report.remedies
    room = nanbench.headroom(model, loss_fn, batch)
    assert not room.safe and room.modules[second].bits < 0


@pytest.mark.parametrize("make", [torchaudio_conformer, espnet_conformer, hugging_face_wav2vec2])
def test_a_damaged_sample_is_named_even_if_it_is_the_longest(make):
    model, loss_fn, batch = make()
    next(iter(batch.values() if isinstance(batch, dict) else batch))[0, 2] = torch.nan
    report = nanbench.diagnose(model, loss_fn, batch)
    assert (report.phase, report.samples, report.remedies) == ("input", [0], ["leave out sample 0"])


def test_an_infeasible_transcript_is_named_inside_hugging_faces_loss():
    model, loss_fn, batch = hugging_face_wav2vec2()
    batch["labels"] = torch.full((3, 20), -100)
    batch["labels"][:, :3], batch["labels"][1] = 5, 7
    report = nanbench.diagnose(model, loss_fn, batch)
    assert (report.op, report.samples, report.fails_in_fp32) == ("ctc_loss", [1], True)
    assert "/transformers/" in report.location


ONLY_TORCH = """
import importlib.metadata as metadata, re, sys

needs = [need for need in metadata.requires("torch") if "extra ==" not in need]
needs = {re.match(r"[\\w.-]+", need)[0].lower().replace("_", "-") for need in needs}
needs |= {"torch", "nanbench", "mpmath", "markupsafe"}
for module, owners in metadata.packages_distributions().items():
    if not needs & {owner.lower().replace("_", "-") for owner in owners} and module not in sys.stdlib_module_names:
        sys.modules.setdefault(module, None)
assert sys.modules["numpy"] is None and sys.modules["pydantic"] is None

import nanbench, torch
from nanbench.cli import main

model, batch = torch.nn.Linear(2, 2), torch.full((2, 2), 1e6)
loss_fn = lambda model, batch: model(batch).float().sum()
watch = nanbench.Watch(model, loss_fn)
watch.before(batch)
with nanbench.autocast("fp16"):
    loss = loss_fn(model, batch)
loss.backward()
incident = watch.after(loss)
assert not nanbench.replay(incident, model, loss_fn).ok and not nanbench.headroom(model, loss_fn, batch).safe
sys.exit(main(["explain", str(incident)]))
"""


@pytest.mark.slow
def test_diagnosis_needs_nothing_but_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", ONLY_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "past fp16's limit" in done.stdout
