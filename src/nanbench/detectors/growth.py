"""A value that keeps climbing: attention scores in any precision, and whatever fp16 has to hold."""

import math
from dataclasses import dataclass, field
from statistics import linear_regression
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanbench.detectors.detector import Detector, Run
from nanbench.detectors.failure import FiniteFailure, number
from nanbench.detectors.history import Curve
from nanbench.findings.diagnosis import Diagnosis
from nanbench.torch_compat.nested import scalar
from nanbench.tracing.attention import AttentionFinder, largest
from nanbench.tracing.calls import PRODUCTS
from nanbench.tracing.operations import Operation, Place

FP16_LIMIT = 65504
# Healthy logits stay in the tens. The second is four doublings from the limit.
_LARGE_LOGIT = 300
_LARGE_IN_FP16 = 4096
_GROWN = 4
_STILL_RISING = 1.1
_FITTED = 4
_CAN_ENLARGE = PRODUCTS | {"add", "add_", "mul", "mul_", "to", "batch_norm", "cudnn_batch_norm"}


class _Seen(NamedTuple):
    """This is the largest value of one place in one sample."""

    value: float
    in_fp16: float  # the largest that fp16 had to hold
    logits: list[Tensor]  # of an attention, the largest of each matrix, for each call


@dataclass(eq=False)
class Climb:
    """These are the samples of one value. `size` is 1 where it becomes large."""

    place: Place
    is_attention: bool
    values: Curve = field(default_factory=Curve)
    latest: list[tuple[int, _Seen]] = field(default_factory=list)  # the last few, by their update
    size: float = 0
    lowest: float = math.inf
    highest: float = 0
    is_told: bool = False

    @property
    def has_grown(self) -> bool:
        return self.highest > _GROWN * self.lowest

    def add(self, step: int, seen: _Seen, size: float) -> None:
        self.values.add(step, seen.value)
        self.latest = [*self.latest, (step, seen)][-_FITTED:]
        self.size = size
        self.lowest = min(size or math.inf, self.lowest)
        self.highest = max(size, self.highest)

    def overflow_in(self, *, in_any_dtype: bool = False) -> float | None:
        """Gives the updates until it passes fp16's limit, if it goes on doubling at its recent pace."""
        sizes = {step: max(seen.in_fp16, seen.value * in_any_dtype) for step, seen in self.latest}
        points = [(step, math.log2(size)) for step, size in sizes.items() if size]
        if len(points) < 2:
            return None
        slope = linear_regression(*zip(*points, strict=True)).slope
        if slope > 0:
            return max(0.0, math.log2(FP16_LIMIT) - points[-1][1]) / slope
        return None

    def words(self) -> str:
        points = self.values.points
        shown = dict(points[place] for place in (0, len(points) // 2, -1))
        what = "The largest attention logit" if self.is_attention else "The largest value here"
        return f"{what} has climbed: {', '.join(f'{number(value)} at update {step}' for step, value in shown.items())}."


@dataclass(frozen=True)
class Growing(FiniteFailure):
    """A value has climbed over many samples."""

    kind = "growth"
    stage = "forward"
    fails_in_fp32 = None
    climb: Climb

    def explanation(self) -> str:
        climb = self.climb
        updates = self.climb.overflow_in()
        sentences = [climb.words()]
        if climb.is_attention:
            sentences.append("A healthy one stays under about 100.")
        if updates is None:
            return " ".join([*sentences, "It has room in this dtype, but a run can collapse with no NaN."])
        room = f"fp16 must hold {number(climb.latest[-1][1].in_fp16)}, and its limit is {number(FP16_LIMIT)}."
        return " ".join([*sentences, room, f"At this pace it overflows in about {updates:,.0f} updates."])

    def advice(self) -> str:
        if self.climb.is_attention:
            return (
                "Keep a checkpoint from now. Compute the scores in fp32. To stop the growth itself, clip the query "
                "and key weights, as --mend does, or lower the learning rate. Either way, keep any batch norm of a "
                "half model in fp32."
            )
        return "Keep a checkpoint from now. Lower the learning rate, normalise what goes in, or keep this part in fp32."


class Growth(Detector):
    """This follows the largest values from sample to sample, and tells of those that keep climbing."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.climbs: dict[object, Climb] = {}
        self._finder = AttentionFinder()
        self._seen: dict[object, _Seen] = {}

    def observe(self, operation: Operation) -> None:
        found = self._finder.find(operation)
        if found:
            self._note(found.place, scalar(found.logits.max()), found.in_fp16, [found.logits.detach()])
        elif operation.call.name in _CAN_ENLARGE and operation.module is not None:
            for output in (each for each in operation.outputs if each.dtype == torch.float16):
                # Masks are large and negative by design.
                peak = largest(output if operation.call.name in PRODUCTS - {"baddbmm"} else output.amax().clamp(min=0))
                self._note(operation.place, peak, peak, [])

    def _note(self, place: Place, value: float, in_fp16: float, logits: list[Tensor]) -> None:
        key = bool(logits), place.key
        climb = self.climbs.setdefault(key, Climb(place, is_attention=bool(logits)))
        before = self._seen.get(key, _Seen(0, 0, []))
        if value > before.value:
            climb.place = place
        self._seen[key] = _Seen(max(value, before.value), max(in_fp16, before.in_fp16), before.logits + logits)

    def sampled(self, loss: Tensor | None) -> None:
        seen = self._seen if loss is not None else {}
        self._seen = {}
        self._finder = AttentionFinder()
        large = [self.climbs[key] for key, sample in seen.items() if self._is_climbing(self.climbs[key], sample)]
        for climb in sorted(large, key=lambda climb: (not climb.is_attention, -climb.size)):
            climb.is_told = True
            if climb.is_attention or "growth" not in self.run.told:  # what follows it grows with it
                self.run.tell(Growing(climb.place, climb))

    def _is_climbing(self, climb: Climb, seen: _Seen) -> bool:
        """Adds the sample, and says whether the climb is to be told now."""
        step = self.run.step
        size = max(seen.value / _LARGE_LOGIT * climb.is_attention, seen.in_fp16 / _LARGE_IN_FP16)
        is_record = size > _STILL_RISING * climb.highest > 0
        # The sample before must have been on the way, or this may be one loud batch.
        is_climbing = is_record and climb.size > 1 / 4 and size > max(1, _GROWN * climb.lowest)
        climb.add(step, seen, size)
        if climb.has_grown and size > 1 / 4 and not climb.is_told:
            self.run.ask_for_sample(max(4, step // (32 if is_record else 6)))
        return is_climbing and not climb.is_told

    def comment_on(self, diagnosis: Diagnosis, module: nn.Module | None) -> str | None:
        """Tells the climb that led to a failure at its place."""
        near = [each for each in self.climbs.values() if each.place.key == (id(module), diagnosis.location)]
        grown = [each for each in near if each.has_grown and each.highest > 1 / 4]
        if not grown:
            return None
        return max(grown, key=lambda each: each.is_attention).words()
