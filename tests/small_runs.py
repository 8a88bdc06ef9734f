"""Models and batches for tests that need no corpus."""

import json

import torch

from nanbench.bench.config.recipes import find_recipe, recipe_files
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.batching import Examples
from nanbench.bench.data.made_up import noise_batch
from nanbench.bench.data.units import Characters
from nanbench.bench.models.building import build_model, place_model
from nanbench.bench.models.system import Step, Task
from nanbench.bench.training.loop import Trainer

FROM_SCRATCH = [name for name in recipe_files() if name != "w2v2_finetune"]  # that one downloads its checkpoint


def model_of(recipe, variant="reported", size="tiny", task=None, **overrides):
    spec = RunSpec.of(
        recipe, variant, size=size, overrides={key.replace("__", "."): value for key, value in overrides.items()}
    )
    return build_model(spec, task or Task(29, 100))


def batch_of(*samples, dtype=torch.float32):
    return noise_batch(*samples, tokens=3, seed=1, dtype=dtype)


def summed_loss(model, batch, pretraining=False):
    """Of all phases, with the same dropout and masks each time."""
    torch.manual_seed(2)
    return sum(loss.total / loss.count for loss in model.losses(batch, Step(pretraining, 0.9)))


def trainer_of(folder, recipe, variant="fixed", precision="fp32", stress=1, workers=0, **overrides):
    stages = [
        "",
        *(["pretraining."] if "pretraining" in find_recipe(recipe)[1].settings and variant != "no_pretraining" else []),
    ]
    light = {f"{stage}batches.seconds": 0.5 for stage in stages} | {"updates": 2, "scaler.initial": 4}
    spec = RunSpec.of(recipe, variant, precision, stress=stress, overrides=light | overrides)
    corpus = Corpus(folder)
    model = place_model(spec, build_model(spec, Task(29, 7)), torch.device("cpu"))
    labels = [torch.arange(samples // 160 + 1).numpy() // 9 % 7 for samples in corpus.train.samples]
    examples = Examples(corpus.train, Characters([]), corpus.train, model.needs_video, labels, 160)
    return Trainer(spec, model, examples, torch.device("cpu"), workers=workers)


def small_checkpoint(folder, change=lambda model: None):
    """A small random wav2vec 2.0, saved as the hub's are."""
    import transformers as hub

    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJ"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    model = hub.Wav2Vec2ForCTC(hub.Wav2Vec2Config(vocab_size=len(letters), conv_dim=[8] * 7, **sizes)).eval()
    with torch.no_grad():
        change(model)
    processor = hub.Wav2Vec2Processor(hub.Wav2Vec2FeatureExtractor(), hub.Wav2Vec2CTCTokenizer(folder / "vocab.json"))
    for part in (model, processor):
        part.save_pretrained(folder)
    return folder, model, processor


def with_huge_key_bias(model):
    attention = model.wav2vec2.encoder.layers[1].attention
    attention.k_proj.bias.fill_(400)
    attention.q_proj.bias.fill_(30)
