"""Small training scripts for the watch's tests, which know nothing of it."""

import textwrap
from pathlib import Path

import field

RUNS = Path(__file__).with_name("runs")
LOOP = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimiser = torch.optim.Adam(model.parameters(), 1e-2)
{setup}
for step in range({steps}):
    x = torch.randn(6, 4)
    optimiser.zero_grad()
{body}
print("final loss 0 weights finite", all(bool(each.isfinite().all()) for each in model.state_dict().values()))
"""


def script(folder, text, **options):
    """Returns the line marked `# born`, and the run."""
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "train.py").write_text(
        "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n" + textwrap.dedent(text)
    )
    run = field.run(path, folder, **options)
    assert "the watch has stopped" not in run.err or "AutocastState" in text, run.err
    return field.born_line(path), run


def loop(folder, body, setup="", steps=30, **options):
    return script(folder, LOOP.format(setup=setup, steps=steps, body=textwrap.indent(body.strip(), "    ")), **options)


def found(run, *names):
    return [tuple(finding[name] for name in names) for finding in run.findings]


def without_a_patched_name(folder):
    import torch

    del torch.nn.utils.clip_grad.clip_grad_norm_
    field.watch(folder)
