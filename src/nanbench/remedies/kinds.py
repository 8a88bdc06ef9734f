"""Each kind of remedy, from the smallest to the largest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING

from nanbench.remedies.remedy import Remedy
from nanbench.remedies.undo import Undo

if TYPE_CHECKING:
    from torch import nn


def _with_twins(names: tuple[str, ...]) -> str:
    twins = f" and its {len(names) - 1} twin(s) in other layers" if len(names) > 1 else ""
    return (names[0] or "the model") + twins


@dataclass(frozen=True)
class RestoreState(Remedy):
    """The weights or buffers were spoilt before the step, so the run must go back to a checkpoint."""

    kind = "restore_state"
    changes_model = False

    def __str__(self) -> str:
        return "restore the non-finite weights and buffers"


@dataclass(frozen=True)
class DropBias(Remedy):
    """Each is a parameter's name, or a part of one, as in `qkv.bias[64:128]`."""

    kind = "drop_bias"
    names_field = "biases"
    biases: tuple[str, ...]

    def __str__(self) -> str:
        others = f" and {len(self.biases) - 1} more like it" if len(self.biases) > 1 else ""
        return f"drop the bias {self.biases[0]}{others}, which the output does not depend on"

    def _change(self, model: "nn.Module") -> list[Undo]:
        from nanbench.remedies.shifts import drop_biases

        return drop_biases(model, self.biases)


@dataclass(frozen=True)
class CentreKeys(Remedy):
    """No diagnosis offers it, as it breaks decoding with a cache. A stored one still applies."""

    kind = "centre_keys"
    modules: tuple[str, ...]
    axis: int

    def __str__(self) -> str:
        return (
            f"centre the output of {_with_twins(self.modules)} over time, "
            "which is right only where each call sees all the keys"
        )

    def _change(self, model: "nn.Module") -> list[Undo]:
        from nanbench.remedies.shifts import centre

        return centre(model, self.modules, self.axis)


@dataclass(frozen=True)
class InFp32(Remedy):
    """These modules compute in fp32."""

    kind = "in_fp32"
    names_field = "modules"
    modules: tuple[str, ...]

    def __str__(self) -> str:
        return f"run {_with_twins(self.modules)} in fp32"

    @property
    def modules_in_fp32(self) -> tuple[str, ...]:
        return self.modules

    def _change(self, model: "nn.Module") -> list[Undo]:
        from nanbench.remedies.patching import run_in

        return run_in("fp32", model, self.modules)


@dataclass(frozen=True)
class UsePrecision(Remedy):
    """Applied, it covers the model's `forward`. The lasting form is the trainer's own setting."""

    kind = "use_precision"
    precision: str

    def __str__(self) -> str:
        if self.precision == "fp32":
            return "use fp32 throughout"
        return f"use {self.precision}"

    @property
    def modules_in_fp32(self) -> tuple[str, ...]:
        return ("",)

    def _change(self, model: "nn.Module") -> list[Undo]:
        from nanbench.remedies.patching import run_in

        return run_in(self.precision, model, [""])


@dataclass(frozen=True)
class LowerLossScale(Remedy):
    """The step passes at this lower loss scale."""

    kind = "lower_loss_scale"
    changes_model = False
    scale: float

    def __str__(self) -> str:
        return f"lower the loss scale to {self.scale:g}"


@dataclass(frozen=True)
class RaiseLossScale(Remedy):
    """The gradients survive at this higher loss scale."""

    kind = "raise_loss_scale"
    changes_model = False
    scale: float

    def __str__(self) -> str:
        return f"raise the loss scale to {self.scale:g}"


@dataclass(frozen=True)
class LeaveOutSamples(Remedy):
    """These samples fail in fp32 too, and the step passes without them."""

    kind = "leave_out_samples"
    changes_model = False
    samples: tuple[int, ...]

    def __str__(self) -> str:
        return self.naming(self.samples)

    @staticmethod
    def naming(names: Sequence[object]) -> str:
        noun = "samples" if len(names) > 1 else "sample"
        return f"leave out {noun} {', '.join(map(str, names))}"


@dataclass(frozen=True)
class EditSource(Remedy):
    """`old` is the text that begins at the line `start` of the file."""

    kind = "edit_source"
    changes_model = False
    file: str
    start: int
    old: str
    new: str

    def __str__(self) -> str:
        end = self.start + self.old.count("\n")
        lines = f"lines {self.start} to {end}" if end > self.start else f"line {self.start}"
        return f"run {lines} of {PurePath(self.file).name} in fp32"

    @property
    def diff(self) -> list[str]:
        old = self.old.split("\n")
        indent = old[0][: len(old[0]) - len(old[0].lstrip())]
        sides = (("-", old), ("+", self.new.split("\n")))
        return [f"{sign} {line.removeprefix(indent)}" for sign, lines in sides for line in lines]

    def applied_to(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.start - 1 : self.start + self.old.count("\n")] = [self.new]
        return "\n".join(lines)
