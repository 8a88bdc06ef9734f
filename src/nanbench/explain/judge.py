"""Whether a log shows a failure: by its losses on each rank, its skipped updates and its evaluations."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from statistics import median
from typing import Literal, NamedTuple

from nanbench.explain.events import Report, Skip
from nanbench.explain.logs import Log
from nanbench.precision.scaling import SUNK_SCALE

Verdict = Literal["failed", "no_failure", "cannot_tell"]
_NORMAL_SKIPS, _FATAL_SKIPS = 3, 25  # in a row. No scaler needs so many to come down from its first scale
_NORMAL_NORMS, _FATAL_NORMS = 2, 4  # lines in a row with a non-finite gradient norm, after a healthy one
_ROUNDS_TO_ZERO = 0.005
_BLOWN_UP = 10  # times the first loss
_LINES_OF_A_NEW_START = 3


class State(Enum):
    HEALTHY = auto()
    BAD_LOSS = auto()
    BAD_NORM = auto()  # under a scaler, that is a skip
    SKIPPING = auto()  # most of the updates that the line covers


class Point(NamedTuple):
    line: int
    report: Report
    state: State
    skips: int  # since the line before


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    points: list[Point]  # of training, on the rank that fared worst
    evaluations: list[Point]
    last_skips: int  # after the last of those points
    has_blown_up: bool = False


def unhealthy_end(points: list[Point]) -> list[Point]:
    healthy = (place for place in range(len(points), 0, -1) if points[place - 1].state is State.HEALTHY)
    return points[next(healthy, 0) :]


def _state(report: Report, skips: int, before: Point | None) -> State:
    if not math.isfinite(report.loss or 0):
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
    if scales := [skip.scale for skip in skips if skip.scale is not None and not skip.is_at_floor]:
        return len(list(groupby(scales))) + _count([skip for skip in skips if skip.scale is None or skip.is_at_floor])
    return max(Counter(skip.rank for skip in skips).values(), default=0)


def _streams(log: Log) -> tuple[dict[tuple[bool, str | None], list[Point]], list[Skip]]:
    """The points by whether they are evaluations and by rank, and the skips after the last."""
    streams: dict[tuple[bool, str | None], list[Point]] = {}
    skips: list[Skip] = []
    for line, event in log.events:
        if isinstance(event, Skip):
            skips.append(event)
        elif isinstance(event, Report):
            points, count = streams.setdefault((event.is_evaluation, event.rank), []), 0
            if skips and not event.is_evaluation:
                count, skips = _count(skips), []
            points.append(Point(line, event, _state(event, count, points[-1] if points else None), count))
    return streams, skips


def _of_end(points: list[Point]) -> Verdict:
    if not (end := unhealthy_end(points)):
        return "no_failure"
    earlier = points[: -len(end)]
    if any(point.state is State.BAD_LOSS for point in end):
        runs = [len(list(run)) for is_bad, run in groupby(point.state is State.BAD_LOSS for point in earlier) if is_bad]
        may_pass = len(end) <= max(runs, default=0) or (len(end) == 1 and end[0].report.is_ctc_alone)
        return "cannot_tell" if may_pass else "failed"
    if (
        sum(max(point.skips, point.report.batches or 0) for point in end if point.state is State.SKIPPING)
        >= _FATAL_SKIPS
    ):
        return "failed"
    if len(end) >= (_FATAL_NORMS if earlier and end[0].state is State.BAD_NORM else _FATAL_SKIPS):
        return "failed"
    return "no_failure" if earlier and len(end) <= _NORMAL_NORMS and not end[-1].report.batches else "cannot_tell"


def _of_last_skips(count: int, skips: list[Skip], points: list[Point]) -> Verdict:
    """Where a line covers many batches, the skips after it need not have come in a row."""
    covered = (points[-1].report.batches or 0) if points else 0
    if any(skip.is_at_floor for skip in skips) or count >= max(_FATAL_SKIPS, covered / 2):
        return "failed"
    return "no_failure" if count <= max(_NORMAL_SKIPS, covered / 50) else "cannot_tell"


def _has_blown_up(points: list[Point]) -> bool:
    losses = [point.report.loss for point in points if point.state is State.HEALTHY and point.report.loss is not None]
    return len(losses) > 5 and min(losses[-3:]) > _BLOWN_UP * max(map(abs, losses[:3])) > 0 and median(losses[:3]) > 0


def _of_messages(log: Log, points: list[Point]) -> Iterator[Verdict]:
    """A requeued job may have gone on, in the same log, from before its failure."""

    def is_final(line: int) -> bool:
        return sum(point.line > line and point.state is State.HEALTHY for point in points) < _LINES_OF_A_NEW_START

    if any(message.is_fatal and is_final(lines[-1]) for message, lines in log.messages.items()):
        yield "failed"
    if log.scales and log.scales[-1][1] < SUNK_SCALE:
        yield "failed"
    if not points or (log.error and log.error[0] > points[-1].line):
        yield "cannot_tell"


def judge(log: Log) -> Judgement:
    order: list[Verdict] = ["failed", "cannot_tell", "no_failure"]
    streams, skips = _streams(log)

    def worst(is_evaluation: bool) -> list[Point]:
        ranks = [points for (kind, _), points in streams.items() if kind == is_evaluation]
        return min(ranks, key=lambda points: (order.index(_of_end(points)), -len(unhealthy_end(points))), default=[])

    points, evaluations, count = worst(False), worst(True), _count(skips)
    verdicts = [_of_end(points), _of_last_skips(count, skips, points), *_of_messages(log, points)]
    verdicts += ["failed"] * ((has_blown_up := _has_blown_up(points)) or bool(unhealthy_end(evaluations)))
    return Judgement(min(verdicts, key=order.index), points, evaluations, count, has_blown_up)
