"""Small training scripts for the watch's tests, which know nothing of it."""

import sys
import textwrap
import types
from pathlib import Path

import field

RUNS = Path(__file__).with_name("watching") / "runs"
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
    assert "the watch has stopped" not in run.err or "Regions" in text, run.err
    return field.born_line(path), run


def loop(folder, body, setup="", steps=30, **options):
    return script(folder, LOOP.format(setup=setup, steps=steps, body=textwrap.indent(body.strip(), "    ")), **options)


def found(run, *names):
    return [tuple(finding[name] for name in names) for finding in run.findings]


def with_a_board(folder, **options):
    """torch's own writer needs a package that the project does not."""
    writer = types.SimpleNamespace(add_scalar=lambda *point: print(*point), flush=lambda: None)
    sys.modules["torch.utils.tensorboard"] = types.SimpleNamespace(SummaryWriter=lambda _: writer)
    field.watch(folder, **options)
