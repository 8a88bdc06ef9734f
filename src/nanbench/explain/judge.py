"""Whether a log shows a failure: by its losses on each rank, its skipped updates and its evaluations."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from statistics import median
from typing import Literal, NamedTuple

from nanbench.explain.events import Report, Skip
from nanbench.explain.logs import Log
from nanbench.explain.runaways import Runaway, runaway_in
from nanbench.precision.scaling import SUNK_SCALE

Verdict = Literal["failed", "no_failure", "cannot_tell"]
_NORMAL_SKIPS, _FATAL_SKIPS = 3, 25  # in a row. No scaler needs so many to come down from its first scale
_NORMAL_NORMS, _FATAL_NORMS = 2, 4  # lines in a row with a non-finite gradient norm, after a healthy one
_ROUNDS_TO_ZERO = 0.005
_COLLAPSED = 256  # times below its highest, for a scale under the next
_LOW_SCALE = 1 / 8
_OFTEN = 0.02  # of the batches. With accumulation, that may be every update
_WORSE = 2  # times its best, for a loss on held-out data
_CHANCE = 0.85  # as an error rate
_LINES_OF_A_NEW_START = 3


class State(Enum):
    """This says whether a line of progress is healthy, or what is wrong with it."""

    HEALTHY = auto()
    BAD_LOSS = auto()
    BAD_NORM = auto()  # under a scaler, that is a skip
    SKIPPING = auto()  # most of the updates that the line covers
    OFTEN_SKIPPING = auto()
    RUNAWAY = auto()  # of the loss
    LOW_SCALE = auto()


class Point(NamedTuple):
    """This is a line of progress, with its state."""

    line: int
    report: Report
    state: State
    skips: int  # since the line before


@dataclass(frozen=True)
class Judgement:
    """This is the verdict on a log, with the lines that it rests on."""

    verdict: Verdict
    points: list[Point]  # of training, on the rank that fared worst
    evaluations: list[Point]
    last_skips: int  # after the last of those points
    runaway: Runaway | None = None
    has_not_learned: bool = False  # its last error rate is at chance


def unhealthy_end(points: list[Point]) -> list[Point]:
    healthy = (place for place in range(len(points), 0, -1) if points[place - 1].state is State.HEALTHY)
    return points[next(healthy, 0) :]


def _state(report: Report, skips: int, before: Point | None) -> State:
    if report.spoilt or not math.isfinite(report.loss or 0):
        return State.BAD_LOSS
    has_bad_norm = not math.isfinite(report.norm or 0)
    if report.hides_nan and report.loss == 0:
        # A fitted model's loss rounds to 0 too. But it comes down gradually, and its gradient stays finite.
        is_sudden = before is None or before.state is State.BAD_LOSS or (before.report.loss or 0) > _ROUNDS_TO_ZERO
        if has_bad_norm or (is_sudden and not report.norm):
            return State.BAD_LOSS
    if report.has_stepped is False or (report.batches and 2 * skips > report.batches):
        return State.SKIPPING
    return State.BAD_NORM if has_bad_norm else State.HEALTHY


def _count(skips: list[Skip]) -> int:
    """Every rank prints the same skip."""
    scales = [skip.scale for skip in skips if skip.scale is not None and not skip.is_at_floor]
    if scales:
        return len(list(groupby(scales))) + _count([skip for skip in skips if skip.scale is None or skip.is_at_floor])
    return max(Counter(skip.rank for skip in skips).values(), default=0)


def _streams(log: Log) -> tuple[dict[tuple[bool, object], list[Point]], list[Skip]]:
    """Gives the points by whether they are evaluations and by their stream, and the skips after the last."""
    streams: dict[tuple[bool, object], list[Point]] = {}
    skips: list[Skip] = []
    for line, event in log.events:
        if isinstance(event, Skip):
            skips.append(event)
        elif isinstance(event, Report):
            points = streams.setdefault((event.is_evaluation, (event.rank, event.stream)), [])
            count = 0
            if skips and not event.is_evaluation:
                count = _count(skips)
                skips = []
            if event.batches and event.has_stepped is not None and log.accumulation:
                event = event._replace(batches=max(1, event.batches // log.accumulation))
            points.append(Point(line, event, _state(event, count, points[-1] if points else None), count))
    return streams, skips


def _marked(points: list[Point], start: int, state: State) -> list[Point]:
    """Gives this state to each healthy point from `start` on."""
    return [
        each._replace(state=state) if place >= start and each.state is State.HEALTHY else each
        for place, each in enumerate(points)
    ]


def _with_frequent_skips(points: list[Point]) -> list[Point]:
    start = len(points)
    while start and points[start - 1].skips > _OFTEN * (points[start - 1].report.batches or math.inf):
        start -= 1
    is_lasting = sum(point.skips for point in points[start:]) >= _FATAL_SKIPS
    if is_lasting:
        return _marked(points, start, State.OFTEN_SKIPPING)
    return points


def _with_low_scale(points: list[Point], scales: list[tuple[int, float]]) -> list[Point]:
    if not scales:
        return points
    lines = [line for line, _ in scales]
    floor = max(SUNK_SCALE, min(_LOW_SCALE, max(scale for _, scale in scales) / _COLLAPSED))
    start = len(points)
    while (
        start
        and points[start - 1].line >= lines[0]
        and scales[bisect_right(lines, points[start - 1].line) - 1][1] < floor
    ):
        start -= 1
    return _marked(points, start, State.LOW_SCALE)


def _with_runaway(points: list[Point]) -> tuple[list[Point], Runaway | None]:
    places = [place for place, point in enumerate(points) if point.state is not State.BAD_LOSS and point.report.loss]
    runaway = runaway_in([points[place].report.loss or 0 for place in places])
    return (_marked(points, places[runaway.start], State.RUNAWAY) if runaway else points), runaway


def _of_end(points: list[Point]) -> Verdict:
    end = unhealthy_end(points)
    if not end:
        return "no_failure"
    earlier = points[: -len(end)]
    if any(point.state is State.BAD_LOSS for point in end):
        runs = [len(list(run)) for is_bad, run in groupby(point.state is State.BAD_LOSS for point in earlier) if is_bad]
        may_pass = len(end) <= max(runs, default=0) or (len(end) == 1 and end[0].report.is_ctc_alone)
        return "cannot_tell" if may_pass else "failed"
    if all(point.state in (State.RUNAWAY, State.LOW_SCALE, State.OFTEN_SKIPPING) for point in end):
        return "cannot_tell"
    if (
        sum(max(point.skips, point.report.batches or 0) for point in end if point.state is State.SKIPPING)
        >= _FATAL_SKIPS
    ):
        return "failed"
    fatal = _FATAL_NORMS if earlier and end[0].state is State.BAD_NORM else _FATAL_SKIPS
    if sum(point.state is not State.RUNAWAY for point in end) >= fatal:
        return "failed"
    if earlier and len(end) <= _NORMAL_NORMS and (end[-1].report.batches or 0) <= 1:
        return "no_failure"
    return "cannot_tell"


def _of_last_skips(count: int, skips: list[Skip], points: list[Point]) -> Verdict:
    """Where a line covers many batches, the skips after it need not have come in a row."""
    covered = (points[-1].report.batches or 0) if points else 0
    if any(skip.is_at_floor for skip in skips) or count >= max(_FATAL_SKIPS, covered / 2):
        return "failed"
    if count <= max(_NORMAL_SKIPS, covered / 50):
        return "no_failure"
    return "cannot_tell"


def _is_worse_held_out(evaluations: list[Point]) -> bool:
    losses = [point.report.loss for point in evaluations if point.state is State.HEALTHY and point.report.loss]
    return len(losses) > 1 and losses[-1] > _WORSE * min(losses) > 0


def _error_rates(evaluations: list[Point]) -> list[float]:
    """Gives them as shares, where a log has them in percent."""
    rates = [rate for point in evaluations if (rate := point.report.error_rate) is not None and math.isfinite(rate)]
    if rates and median(rates) > 2:
        return [rate / 100 for rate in rates]
    return rates


def _of_messages(log: Log, points: list[Point]) -> Iterator[Verdict]:
    """A requeued job may have gone on, in the same log, from before its failure."""

    def is_final(line: int) -> bool:
        return sum(point.line > line and point.state is State.HEALTHY for point in points) < _LINES_OF_A_NEW_START

    if any(message.is_fatal and is_final(lines[-1]) for message, lines in log.messages.items()):
        yield "failed"
    if any(scale < SUNK_SCALE for _, scale in log.scales[-1:]):
        yield "failed"
    if not points or (log.error and log.error[0] > points[-1].line):
        yield "cannot_tell"


def judge(log: Log) -> Judgement:
    order: list[Verdict] = ["failed", "cannot_tell", "no_failure"]
    streams, skips = _streams(log)
    scales = log.scales

    def badness(points: list[Point]) -> tuple[int, int, int]:
        return order.index(_of_end(points)), -len(unhealthy_end(points)), -len(points)

    trainings = [points for (is_evaluation, _), points in streams.items() if not is_evaluation]
    marked = [_with_runaway(_with_low_scale(_with_frequent_skips(points), scales)) for points in trainings]
    points, runaway = min(marked, key=lambda each: badness(each[0]), default=([], None))
    evaluations = min(
        (points for (is_evaluation, _), points in streams.items() if is_evaluation), key=badness, default=[]
    )
    rates = _error_rates(evaluations)
    is_at_chance = bool(rates) and rates[-1] > _CHANCE
    count = _count(skips)
    verdicts = [_of_end(points), _of_last_skips(count, skips, points), *_of_messages(log, points)]
    if unhealthy_end(evaluations) or (runaway and (runaway.is_certain or _is_worse_held_out(evaluations))):
        verdicts.append("failed")
    if is_at_chance:
        verdicts.append("failed" if rates[-1] > _WORSE * min(rates) else "cannot_tell")
    return Judgement(min(verdicts, key=order.index), points, evaluations, count, runaway, is_at_chance)
