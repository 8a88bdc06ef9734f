"""Each fix is applied to the live model from outside, so that upstream's code stays as it was published."""

import re

from torch import nn

from nanbench.remedies.kinds import InFp32


def run_in_fp32(model: nn.Module, pattern: str) -> None:
    names = tuple(name for name, _ in model.named_modules() if re.search(pattern, name))
    assert names, f"no module is named like {pattern}"
    InFp32(names).apply(model)
