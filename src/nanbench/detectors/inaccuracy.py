"""A run that stays finite, but parts from its fp32 twin at some line, and is still apart where the model ends."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import FiniteFailure, number
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.line_edits import lines_in_fp32
from nanbench.diagnosis.mechanisms import dtype_name
from nanbench.diagnosis.reruns import Rerun, Trial
from nanbench.diagnosis.triage import Triage
from nanbench.tracing.calls import PRODUCTS, is_real_or_complex
from nanbench.tracing.observer import Observer
from nanbench.tracing.operations import Operation, Place

# Relative errors. Rounding alone leaves a deep model in bf16 a few percent from fp32.
_PARTED = 0.1
_STILL_APART = 0.04
_AT_THE_END = 0.15
_JUMP = 3
_COARSE = 0.1  # an absolute error, which matters to a phase, a logit or a count
_MASKED = -9e3
_TO_INTEGERS = ("round", "floor", "ceil", "trunc", "sign")
_READ_ABSOLUTELY = (
    "sin",
    "cos",
    "polar",
    "exp",
    "softmax",
    "safe_softmax",
    "sub",
    "floor",
    "round",
    "remainder",
    "fmod",
)


class _Rounding(NamedTuple):
    """This is the place where a value parted from its twin, and by how much."""

    place: Place
    error: float
    size: float
    dtype: torch.dtype

    @property
    def skips_integers(self) -> bool:
        return self.size > 2 / torch.finfo(self.dtype).eps


@dataclass(frozen=True)
class Departure(FiniteFailure):
    """A finite value is far from what fp32 computes."""

    kind = "inaccurate"
    stage = "forward"
    fails_in_fp32 = False

    def with_remedy(self, diagnosed: DiagnosedFailure, triage: Triage) -> DiagnosedFailure:
        if triage.last_pass is None:
            return diagnosed
        replay = triage.replay_of_pass(triage.last_pass)
        with suppress(Exception), triage.opened(replay, 1) as rerun:
            if _trial_of_accuracy(rerun).failed:
                return diagnosed.with_edit(lines_in_fp32(replay, rerun, self.place.location, _trial_of_accuracy))
        return diagnosed


def _trial_of_accuracy(rerun: Rerun) -> Trial:
    detector = Inaccuracy(Run(is_shadowed=True))
    observed = Observer(detector.observe, shadowed=True).observing()(rerun.loss_fn)
    trial = replace(rerun, loss_fn=observed, backward=False).trial()
    if trial.passed and detector.has_parted:
        return Trial("failed")
    return trial


@dataclass(frozen=True)
class Inaccurate(Departure):
    """The error of one line has reached the end of the pass."""

    rounding: _Rounding  # where it began
    seen_in: str | None  # the operation that made a large relative error of it
    error_at_end: float = 0

    def explanation(self) -> str:
        _, error, size, dtype = self.rounding
        if error == math.inf:
            start = (
                f"A value of {number(size)} overflows {dtype_name(dtype)} here, and a later operation hides the Inf."
            )
        elif self.seen_in:
            start = (
                f"{dtype_name(dtype)} rounds values of up to {number(size)} by up to {number(error)} here, "
                f"which is too coarse for the {self.seen_in} after it."
            )
        else:
            start = (
                "The result here is far from fp32's, though its operands were close: "
                f"{dtype_name(dtype)} loses it to cancellation or underflow."
            )
        return f"{start} Where the model ends, it is {self.error_at_end:.0%} from what fp32 computes."

    def advice(self) -> str:
        return "Compute this line, and what reads its result, in fp32 with autocast off."


@dataclass(frozen=True)
class RoundedInteger(Departure):
    """A whole number has become another, as its dtype cannot hold it."""

    dtype: torch.dtype
    got: int
    wanted: int

    def explanation(self) -> str:
        return (
            f"An integer is computed in {dtype_name(self.dtype)}, "
            f"and comes out as {self.got} where fp32 gives {self.wanted}."
        )

    def advice(self) -> str:
        return "Compute lengths, positions and indices as integers, or in fp32."


class _Mark(NamedTuple):
    """This is what is known of one value's error, as it is handed from operation to operation."""

    error: float = 0
    is_learned: bool = False  # it depends on a weight
    coarse: _Rounding | None = None  # the first rounding that left it a large absolute error
    parted: Inaccurate | None = None


def _errors(real: Tensor, twin: Tensor) -> tuple[float, float, float]:
    """Returns the relative error, the largest absolute one, and the largest value. Masks are left out."""
    unused = ~(twin.isfinite() & (twin > _MASKED))
    twin = twin.masked_fill(unused, 0)
    gap = (real - twin).masked_fill_(unused, 0).abs_().nan_to_num_(math.inf, math.inf)
    distance, length, error, size = torch.stack([gap.norm(), twin.norm(), gap.max(), twin.abs().max()]).tolist()
    return (distance / length if length else 0), error, size


class Inaccuracy(Detector):
    """This compares each sampled operation with its fp32 twin, and follows an error to the loss."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._marks: WeakKeyDictionary[Any, _Mark] = WeakKeyDictionary()
        self.mismatch: RoundedInteger | None = None  # the first of the sample in hand
        self._end = _Mark()  # of the last product that a weight has a part in
        self._suspected: Counter[str | None] = Counter()

    @property
    def has_parted(self) -> bool:
        return bool(self.mismatch or self._end.parted)

    def _mark_of(self, tensor: Tensor) -> _Mark:
        mark = self._marks.get(tensor.untyped_storage(), _Mark())
        if tensor.requires_grad:
            return mark._replace(is_learned=True)
        return mark

    def observe(self, operation: Operation) -> None:
        if not self.run.is_shadowed:
            return
        marks = [self._mark_of(each) for each in operation.call.operands if is_real_or_complex(each)] or [_Mark()]
        is_learned = any(mark.is_learned for mark in marks)
        coarse = next(filter(None, (mark.coarse for mark in marks)), None)
        if -1 in operation.twins and coarse and not is_learned and operation.result.dtype != torch.bool:
            self._of_integers(operation.result, operation.twins[-1], coarse)
        for place, output in enumerate(operation.call.outputs(operation.result)):
            mark = _Mark(is_learned=is_learned)
            if place in operation.twins and output.numel():
                mark = self._compared(operation, output, operation.twins[place], marks, coarse)._replace(
                    is_learned=is_learned
                )
                if operation.call.name in PRODUCTS and is_learned:
                    self._end = mark
            self._marks[output.untyped_storage()] = mark

    def _compared(
        self, operation: Operation, output: Tensor, twin: Tensor, marks: list[_Mark], coarse: _Rounding | None
    ) -> _Mark:
        relative, error, size = _errors(output, twin)
        parted = next(filter(None, (mark.parted for mark in marks)), None)
        if parted and parted.rounding.error == math.inf:  # the zero that an Inf turns into may look small for a while
            return _Mark(relative, parted=parted)
        if error < _COARSE and relative < _STILL_APART:
            return _Mark(relative)
        own = _Rounding(operation.place, error, size, output.dtype)
        if coarse and own.skips_integers and not coarse.skips_integers:  # the earlier one only moved a near tie
            coarse = own
        if parted is None and relative > max(_PARTED, _JUMP * max(mark.error for mark in marks)):
            is_amplified = coarse and error < math.inf and operation.call.name in _READ_ABSOLUTELY
            start = coarse if coarse and is_amplified else own
            parted = Inaccurate(start.place, start, operation.call.name if is_amplified else None)
        coarsest = (coarse or own) if error >= _COARSE else None
        still_apart = parted if relative > _STILL_APART else None
        return _Mark(relative, is_learned=False, coarse=coarsest, parted=still_apart)

    def _of_integers(self, real: Tensor, twin: Tensor, coarse: _Rounding) -> None:
        is_a_near_tie = coarse.place.op in _TO_INTEGERS and not coarse.skips_integers  # as any quantiser has
        if not (self.mismatch or is_a_near_tie) and (differs := real != twin).any():
            self.mismatch = RoundedInteger(coarse.place, coarse.dtype, int(real[differs][0]), int(twin[differs][0]))

    def sampled(self, loss: Tensor | None) -> None:
        end = self._end
        self._end = _Mark()
        self._marks.clear()
        if self.mismatch:
            self.run.tell(self.mismatch)
            self.mismatch = None
            return
        if loss is None or not (end.parted and _AT_THE_END < end.error < math.inf):
            return
        if "growth" in self.run.told and "softmax" in (end.parted.seen_in or ""):
            return
        self._suspected[end.parted.place.location] += 1
        # One batch can be unlucky, as when a near tie falls the other way. An overflow needs no second look.
        if self._suspected[end.parted.place.location] > 1 or end.parted.rounding.error == math.inf:
            self.run.tell(Inaccurate(end.parted.place, end.parted.rounding, end.parted.seen_in, end.error))
        else:
            self.run.ask_for_sample(shadowed=True)
