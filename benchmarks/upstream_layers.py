"""Our layers against those of the five reports' own programs, with the same weights and inputs."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from keeping import keep
from torch import Tensor
from upstream import programs
from upstream.our_layers import our_layer
from upstream.probing import CASES, measure, summary, values_of

from nanbench.files import write_json

RECORDED = programs.ROOT / "tests/bench/models/upstream"


def _theirs(folder: Path, python: Path, name: str, shapes: dict[str, list[int]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, "-W", "ignore", "-m", "upstream.their_layers", name, out := Path(scratch, "measured.pt")]
        variables = programs.variables(folder, CASES[name].recipe)
        subprocess.run(command, input=json.dumps(shapes), text=True, env=variables, cwd=scratch, check=True)
        return torch.load(out)


def _difference(ours: Tensor, theirs: Tensor) -> str:
    return f"{(ours - theirs).abs().max() / theirs.abs().max():.0e}"


def _factor(value: float | None) -> str:
    return "never" if value is None else f"×{value:,.4g}" if value < 1000 else f"×{value:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    programs.add_arguments(parser, list(programs.SOURCES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder, python = programs.prepared(options)
    lines = [["recipe", "layers", "output", "gradient", "first non-finite in fp16: ours, upstream's"]]
    for name, case in CASES.items():
        if case.recipe not in options.recipes:
            continue
        layer, shapes = our_layer(name)
        ours, theirs = measure(case, layer, values_of(case, shapes)), _theirs(folder, python, name, shapes)
        write_json(RECORDED / f"{name}.json", summary(theirs))
        gradients = [torch.cat([each.flatten() for each in side["gradients"].values()]) for side in (ours, theirs)]
        overflows = [
            f"{probe} {_factor(ours['overflows'][probe])}, {_factor(theirs['overflows'][probe])}"
            for probe in case.probes
        ]
        differences = _difference(ours["output"], theirs["output"]), _difference(*gradients)
        lines.append([case.recipe, case.about, *differences, "; ".join(overflows)])
    note = (
        "The largest difference in fp32, as a share of upstream's largest value. The last column multiplies those "
        "values until emulated fp16 fails. Random weights, of width 16."
    )
    keep("upstream-layers", lines, note)


if __name__ == "__main__":
    main()
