"""Our emulated products against those of real tensor cores: recorded ones, and at real lengths those of a model.

The recordings are by F. A. Khattak and M. Mikaitis ("Accurate Models of NVIDIA Tensor Cores"). The model is
P. Xie's MMA-Sim: `pip install mmasim==2.1.1`. It is used only for a GPU whose every recording it reproduces.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from keeping import keep
from mmasim.nv_ptx.sim import MMA
from torch import Tensor
from upstream import programs

import nanbench
from nanbench.precision.policy import dtype_of

ARCHITECTURES = {
    "V100": "Volta",
    "A100": "Ampere",
    "A2": "Ampere",
    "Ada": "Ada Lovelace",
    "L40S": "Ada Lovelace",
    "H100": "Hopper",
    "H200": "Hopper",
    "B200": "Blackwell",
}
LENGTHS, SIDE = (64, 1024, 4096), 64  # a head's depth, a layer's width and its feed-forward's; SIDE² products of each


def recorded(folder: Path, name: str, base: int) -> Tensor:
    (path,) = folder.glob(name)
    words = [[int(word, base) for word in line.split()] for line in path.read_text().splitlines() if line.strip()]
    return torch.from_numpy(np.array(words, np.uint32).view(np.float32))


def emulated(precision: str, left: Tensor, right: Tensor) -> Tensor:
    with nanbench.autocast(precision):
        return left @ right


def steps_apart(ours: Tensor, theirs: Tensor) -> int:
    """In values of the half format, of which neighbours are one step apart."""
    places = [torch.where(each < 0, -1, 1) * each.abs().view(torch.int16).int() for each in (ours, theirs)]
    return int((places[0] - places[1]).abs().max())


def line(gpu: str, precision: str, folder: Path) -> list[str]:
    dtype, ptx = dtype_of(precision), precision.replace("fp", "f")
    a, b = (recorded(folder, f"{name}_*", 16).to(dtype) for name in "ab")
    c, d = (recorded(folder, f"{name}_*_fp32.txt", 2)[:, 0] for name in "cd")
    # Our product has no fp32 addend. So that is cut into three half terms, whose sum is exact.
    pieces = []
    for scale in (1, 2**8, 2**14):
        rest = c.double() - sum(piece.double() / factor for piece, factor in pieces)
        pieces.append(((rest * scale).to(dtype), scale))
    assert torch.equal(sum(piece.double() / factor for piece, factor in pieces), c.double())
    left = torch.cat([a, *(piece[:, None] for piece, _ in pieces)], 1)
    right = torch.cat([b, torch.tensor([1 / factor for _, factor in pieces], dtype=dtype).expand(len(b), -1)], 1)
    ours, theirs = emulated(precision, left[:, None], right[..., None]).flatten(), d.to(dtype)
    words = [gpu, precision, f"{int((ours == theirs).sum()):,} of {len(d):,}", str(steps_apart(ours, theirs))]

    model = MMA(ARCHITECTURES[gpu], f"{'m8n8k4' if gpu == 'V100' else 'm16n8k16'}.f32.{ptx}.{ptx}.f32")
    if not torch.equal(model.dpa(a, b, c), d):
        return [*words, *["the model is not bit-exact"] * (len(LENGTHS) + 1)]
    generator, largest = torch.Generator().manual_seed(0), 0.0
    for length in LENGTHS:
        rows, columns = torch.randn(2, SIDE, length, generator=generator).to(dtype)
        pairs = torch.broadcast_tensors(rows[:, None], columns[None])
        ours, theirs = emulated(precision, rows, columns.T), model.dpa(*pairs, torch.zeros(SIDE, SIDE)).to(dtype)
        words.append(f"{(ours == theirs).float().mean():.1%}")
        largest = max(largest, float((ours.float() - theirs.float()).abs().max() / theirs.float().abs().max()))
    return [*words, f"{largest:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="outside this project; the recordings are cloned into it")
    folder = programs.outside(parser.parse_args().folder)
    programs.ensure_checkout(folder, "MATLAB-tensor-core")
    torch.set_num_threads(1)
    header = ["GPU", "format", "equal to the recorded", "largest difference, in steps"]
    header += [*(f"equal at {length:,} terms" for length in LENGTHS), "largest difference there"]
    places = {
        (gpu, name): folder / "MATLAB-tensor-core/model_validation" / gpu / name
        for gpu in ARCHITECTURES
        for name in ("fp16", "bf16")
    }
    note = (
        "Each result is summed in fp32 and then rounded to the half format, as in a layer. A step is the gap between "
        "two neighbouring values of that format. The recorded products have 4 to 16 terms. The longer ones are of "
        f"{SIDE**2:,} pairs of normal random vectors, with seed 0, "
        "and their difference is a share of the largest result."
    )
    keep("tensor-cores", [header, *(line(*names, path) for names, path in places.items() if path.exists())], note)


if __name__ == "__main__":
    main()
