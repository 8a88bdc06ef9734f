"""A value that keeps climbing: attention scores in any precision, and whatever fp16 has to hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import linear_regression

import torch
from torch import Tensor

from nanbench.detectors.attention import Attention, AttentionFinder, largest
from nanbench.detectors.detector import Detector, Notice, Operation, Place, Run, number
from nanbench.detectors.history import Curve
from nanbench.diagnosis.calls import PRODUCTS
from nanbench.precision.nested import scalar

FP16_LIMIT = 65504
# Healthy logits stay in the tens. The second is four doublings from the limit.
_LARGE_LOGIT, _LARGE_IN_FP16 = 300, 4096
_GROWN, _STILL_RISING, _FITTED = 4, 1.1, 4
_CAN_ENLARGE = PRODUCTS | {"add", "add_", "mul", "mul_", "to", "batch_norm", "cudnn_batch_norm"}


@dataclass
class Climb:
    """The samples of one value. `size` is 1 where it becomes large."""

    place: Place
    is_attention: bool
    values: Curve = field(default_factory=Curve)
    in_fp16: list[tuple[int, float]] = field(default_factory=list)  # the last few
    size: float = 0
    lowest: float = math.inf
    highest: float = 0
    is_told: bool = False

    @property
    def has_grown(self) -> bool:
        return self.highest > _GROWN * self.lowest

    def overflow_in(self) -> float | None:
        """Updates, if it goes on doubling at its recent pace."""
        points = [(step, math.log2(value)) for step, value in dict(self.in_fp16).items() if value]
        if len(points) < 2:
            return None
        slope = linear_regression(*zip(*points, strict=True)).slope
        return max(0.0, math.log2(FP16_LIMIT) - points[-1][1]) / slope if slope > 0 else None

    def words(self) -> str:
        points = self.values.points
        shown = dict(points[place] for place in (0, len(points) // 2, -1))
        what = "The largest attention logit" if self.is_attention else "The largest value here"
        return f"{what} has climbed: {', '.join(f'{number(value)} at update {step}' for step, value in shown.items())}."


@dataclass(frozen=True)
class Growing(Notice):
    kind, stage, fails_in_fp32 = "growth", "forward", None
    climb: Climb

    def explanation(self) -> str:
        climb, updates = self.climb, self.climb.overflow_in()
        sentences = [climb.words(), *["A healthy one stays under about 100."] * climb.is_attention]
        if updates is None:
            return " ".join([*sentences, "It has room in this dtype, but a run can collapse with no NaN."])
        room = f"fp16 must hold {number(climb.in_fp16[-1][1])}, and its limit is {number(FP16_LIMIT)}."
        return " ".join([*sentences, room, f"At this pace it overflows in about {updates:,.0f} updates."])

    def advice(self) -> str:
        if self.climb.is_attention:
            return (
                "Keep a checkpoint from now. To stop the growth, clip the query and key weights, as --mend does, or "
                "lower the learning rate. A wider dtype only makes room for it."
            )
        return "Keep a checkpoint from now. Lower the learning rate, normalise what goes in, or keep this part in fp32."


class Growth(Detector):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.climbs: dict[object, Climb] = {}
        self.on_attention: Callable[[Climb, Attention], None] | None = None
        self._finder, self._seen = AttentionFinder(), dict[object, tuple[float, float]]()

    def observe(self, operation: Operation) -> None:
        if found := self._finder.find(operation):
            climb = self._note(found.place, scalar(found.logits.max()), found.in_fp16, is_attention=True)
            if self.on_attention:
                self.on_attention(climb, found)
        elif operation.call.name in _CAN_ENLARGE and operation.module is not None:
            for output in (each for each in operation.outputs if each.dtype == torch.float16):
                # Masks are large and negative by design.
                peak = largest(output if operation.call.name in PRODUCTS - {"baddbmm"} else output.amax().clamp(min=0))
                self._note(operation.place, peak, peak, is_attention=False)

    def _note(self, place: Place, value: float, in_fp16: float, *, is_attention: bool) -> Climb:
        key = is_attention, place.module, place.location
        climb, before = self.climbs.setdefault(key, Climb(place, is_attention)), self._seen.get(key, (0, 0))
        climb.place = place if value > before[0] else climb.place
        self._seen[key] = max(value, before[0]), max(in_fp16, before[1])
        return climb

    def sampled(self, loss: Tensor | None) -> None:
        seen, self._seen, self._finder = self._seen, {}, AttentionFinder()
        large = []
        for key, (value, in_fp16) in seen.items() if loss is not None else ():
            climb, step = self.climbs[key], self.run.step
            size = max(value / _LARGE_LOGIT * climb.is_attention, in_fp16 / _LARGE_IN_FP16)
            is_record = size > _STILL_RISING * climb.highest > 0
            # The sample before must have been on the way, or this may be one loud batch.
            is_climbing = is_record and climb.size > 1 / 4 and size > max(1, _GROWN * climb.lowest)
            climb.values.add(step, value)
            climb.in_fp16 = [*climb.in_fp16, (step, in_fp16)][-_FITTED:]
            climb.size, climb.lowest, climb.highest = (
                size,
                min(size or math.inf, climb.lowest),
                max(size, climb.highest),
            )
            large += [climb] * (is_climbing and not climb.is_told)
            if climb.has_grown and size > 1 / 4 and not climb.is_told:
                self.run.ask_for_sample(max(4, step // (32 if is_record else 6)))
        for climb in sorted(large, key=lambda climb: (not climb.is_attention, -climb.size)):
            climb.is_told = True
            if climb.is_attention or "growth" not in self.run.told:  # what follows it grows with it
                self.run.tell(Growing(climb.place, climb))

    def climb_to(self, location: str | None, module: object) -> Climb | None:
        """The one that led to a failure at this place."""
        near = [
            each for each in self.climbs.values() if each.place.module is module and each.place.location == location
        ]
        return max(
            (each for each in near if each.has_grown and each.highest > 1 / 4),
            key=lambda each: each.is_attention,
            default=None,
        )
