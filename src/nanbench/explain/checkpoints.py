"""Which tensors of anyone's checkpoint are not finite. "Finite" is said only of what was read."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from nanbench.errors import InputError
from nanbench.explain.tensors import tensors_of

_LISTED = 8
_AT_ONCE = 2**24
_BOOKKEEPING = "the trainer's own notes"
_KINDS = {
    "optimizer states": re.compile(r"optim|exp_avg|momentum_buffer|square_avg"),
    "buffers": re.compile(r"running_(mean|var)$|_buffers\."),
}
_OF_A_TRAINER = re.compile(r"(^|: )((callbacks|loops|lr_schedulers|hyper_parameters|reporter|extra_state)\.|best\w*$)")
_WEIGHTS = "weights or other buffers"


@dataclass(frozen=True)
class Nonfinite:
    """This is one tensor that holds a NaN or an infinity."""

    name: str
    kind: str
    nans: int
    infinities: int
    size: int
    may_be_mask: bool

    def __str__(self) -> str:
        mask = "; only -inf, so it may be a mask" if self.may_be_mask else ""
        return f"{self.name}: {self.nans:,} NaN and {self.infinities:,} Inf of {self.size:,}{mask}"


@dataclass
class Inspection:
    """This says what was read of a checkpoint, what was not finite, and what could not be read."""

    tensors: int = 0
    spoilt: list[Nonfinite] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


def _nonfinite(name: str, tensor: Tensor) -> Nonfinite | None:
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    nans = above = below = 0
    for part in (part.float() if part.element_size() == 1 else part for part in values.split(_AT_ONCE)):
        nans = nans + int(part.isnan().sum())
        above = above + int(part.isposinf().sum())
        below = below + int(part.isneginf().sum())
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), _WEIGHTS)
    if not (tensor.dim() or nans) and _OF_A_TRAINER.search(name):  # a best score starts at infinity
        kind = _BOOKKEEPING
    if nans or above or below:
        return Nonfinite(name, kind, nans, above + below, len(values), not (nans or above))
    return None


def inspect_checkpoint(given: Path, files: list[Path]) -> Inspection:
    found = Inspection()
    for file in files:
        folder = given if given.is_dir() else given.parent
        label = "" if files == [given] else f"{file.relative_to(folder)}: "
        try:
            tensors = tensors_of(file)
        except InputError as error:
            if files == [given]:
                raise
            if not file.exists() or file.stat().st_size > 64:  # SpeechBrain keeps its counters in files of a few bytes
                found.unread.append(f"{label}{str(error).removeprefix(f'{file}: ') if file.exists() else 'missing.'}")
            continue
        for name, tensor in tensors:
            if tensor is None or "float4" in str(tensor.dtype):
                found.unread.append(f"{label}{name}: of a kind that cannot be read here.")
            else:
                found.tensors += 1
                found.spoilt += filter(None, [_nonfinite(label + name, tensor)])
    if not found.tensors:
        raise InputError(" ".join([f"{given}: holds no floating-point tensor that can be read.", *found.unread[:1]]))
    return found


def _listed(title: str, items: list[str]) -> list[str]:
    more = [f"    and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    if items:
        return [f"  {title} ({len(items)})", *(f"    {item}" for item in items[:_LISTED]), *more]
    return []


def checkpoint_report(found: Inspection) -> str:
    faults = [each for each in found.spoilt if each.kind != _BOOKKEEPING]
    heading = f"{len(faults):,} of {found.tensors:,} floating-point tensors are not finite."
    which = "that were read" if found.unread else "of the model and its optimizer"
    lines = [
        heading if faults else f"All {found.tensors - len(found.spoilt):,} floating-point tensors {which} are finite."
    ]
    for kind in dict.fromkeys(each.kind for each in faults):
        lines += _listed(kind, [str(each) for each in faults if each.kind == kind])
    lines += _listed(
        f"{_BOOKKEEPING}, which may be infinite", [each.name for each in found.spoilt if each not in faults]
    )
    lines += _listed("not read", found.unread)
    kinds = {each.kind for each in faults if not each.may_be_mask}
    if kinds == {"buffers"}:
        lines.append("Only buffers are corrupted: a bad forward pass wrote them, though its update was skipped.")
    if kinds:
        lines.append("Training cannot mend this. Go on from an earlier checkpoint under: nanbench watch -- COMMAND")
    else:
        lines.append(
            "Nothing is known of the rest." if found.unread else "Go on from it under: nanbench watch -- COMMAND"
        )
    return "\n".join(lines)
