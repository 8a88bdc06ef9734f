"""The change that the watch prints is applied to the source, and must then train."""

import math

import pytest
from watched_loops import script

from nanbench.remedies.remedy import Remedy

LOOP = """
class Net(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        {inside}
        return hidden
def helper(y):
    {helper}
model = Net(4, 4){cast}
for step in range(3):
    x = torch.randn(6, 4){cast}
    with torch.autocast("cpu", torch.float16, enabled={autocast}):
        y = model(x)
        {outside}
    loss.backward()
print(loss.item())
"""
PLAIN = {"inside": "pass", "helper": "pass", "outside": "loss = y.float().mean()", "cast": "", "autocast": True}
CASES = {
    "a product": {"inside": "hidden = (hidden * 300).mT @ (hidden * 300) / 1e5"},
    "a sum in place": {"inside": "hidden += torch.full((4,), 7e4)"},
    "several lines": {"inside": "hidden = torch.exp(\n            hidden + 12  # é\n        ).log()"},
    "a half model": {
        "inside": "hidden = (hidden * 1e3).square().sqrt()\n        hidden = super().forward(hidden / 1e3)",
        "cast": ".half()",
        "autocast": False,
    },
    "a cast of its own": {"inside": "hidden = (hidden.float() * 1e6).to(hidden.dtype) / 1e6"},
    "outside any module": {"outside": "loss = (y * 1e3).square().mean().sqrt()"},
    "in a helper": {"helper": "return (0 * y).clamp(min=1e-10).log().mean()", "outside": "loss = helper(y)"},
    "around a model's call": {"outside": "loss = (model(x) * 1e3).square().mean().sqrt()"},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
@pytest.mark.oldest
def test_the_printed_change_makes_the_script_finite(tmp_path, name):
    before = script(tmp_path, LOOP.format(**PLAIN | CASES[name]))[1]
    edit = Remedy.from_dict(before.findings[0]["cures"][0])
    after = script(tmp_path / "edited", edit.applied_to((tmp_path / "train.py").read_text()))[1]
    assert not math.isfinite(float(before.out)) and math.isfinite(float(after.out)) and after.findings == []
    assert before.stored["verdict"]["cause"] == "precision" and edit.new.count("\n") <= edit.old.count("\n") + 1
