"""A user's own recipe, corpus and suite, as small as they can be."""

import json
import subprocess
import sys

from media_files import write_sound

MODEL = """
import torch.nn.functional as F
from torch import nn
import nanbench

class Model(nanbench.CtcSystem):
    def __init__(self, config, task):
        super().__init__(config, task)
        self.filters, self.head = nn.Conv1d(1, 8, 640, stride=640), nn.Linear(8, task.vocabulary)

    def ctc_log_probs(self, batch):
        features = self.filters(batch["sound"][:, None].to(self.dtype)).tanh()
        return self.head(features.mT).float().log_softmax(-1), batch["samples"] // 640

    def losses(self, batch, step):
        open("passes", "a").write("x")
        log_probs, frames = self.ctc_log_probs(batch)
        yield nanbench.Loss(F.ctc_loss(log_probs.transpose(0, 1), batch["tokens"], frames, batch["token_counts"]))
"""


def write_toy(folder, model=MODEL):
    settings = {"system": "model.py", "optimiser": {"learning_rate": 0.01}, "batches": {"seconds": 4}}
    variants = {"reported": {"about": "x"}, "fixed": {"about": "y", "set": {"optimiser.clip": 1}}}
    (folder / "recipes/toy").mkdir(parents=True, exist_ok=True)
    (folder / "recipes/toy/model.py").write_text(model)
    recipe = {"about": "toy", "settings": settings | {"decoding": {"beam": 1}}, "sizes": {"tiny": {"updates": 6}}}
    (folder / "recipes/toy/recipe.yaml").write_text(json.dumps(recipe | {"variants": variants}))


def write_suite(folder, **group):
    write_sound(folder / "a.wav")
    (folder / "m.csv").write_text("id,path,text\n" + "".join(f"u{number},a.wav,one\n" for number in range(8)))
    group = {"corpus": "talks", "recipes": ["toy"], "variants": ["reported"], "precisions": ["fp32"]} | group
    corpora = {"talks": {"kind": "manifest", "source": str(folder / "m.csv")}}
    (folder / "s.yaml").write_text(json.dumps({"corpora": corpora, "groups": [group]}))


def passes(folder):
    return (folder / "passes").stat().st_size


WORKFLOW = [sys.executable, "-m", "nanbench", "run", "--cores", "1"]


def run(folder, *arguments, fails=False):
    done = subprocess.run(
        [*WORKFLOW, *arguments], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert bool(done.returncode) == fails and "Traceback" not in done.stdout, done.stdout
    return done.stdout
