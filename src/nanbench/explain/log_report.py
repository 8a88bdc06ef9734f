"""What a log shows, what it cannot, and what to run next."""

import math
from collections.abc import Iterator
from typing import Any

from nanbench.explain.events import Probe
from nanbench.explain.judge import Judgement, Point, State, unhealthy_end
from nanbench.explain.logs import Log
from nanbench.findings.diagnosis import labelled

_VERDICTS = {
    "failed": "The run has failed.",
    "no_failure": "It shows no lasting failure.",
    "cannot_tell": "It cannot tell whether the run has failed.",
}
_MOST_LISTED = 5
Rows = Iterator[tuple[str, str]]


def _described(point: Point) -> str:
    report = point.report
    values = {"loss": report.loss, "gradient norm": report.norm, "loss scale": report.scale}
    place = report.place
    if report.rank:
        place += f" on rank {report.rank}"
    if point.line:
        place += f" (line {point.line})"
    return f"{place}: " + ", ".join(f"{name} {value:g}" for name, value in values.items() if value is not None)


def _places(points: list[Point]) -> str:
    more = f", and {len(points) - _MOST_LISTED} more" if len(points) > _MOST_LISTED else ""
    return "; ".join(point.report.place for point in points[:_MOST_LISTED]) + more


def _of_training(found: Judgement) -> Rows:
    points = found.points
    end = unhealthy_end(found.points)
    earlier = points[: len(points) - len(end)]
    yield "healthy", f"Last at {_described(earlier[-1])}." if earlier else "No line shows a healthy update."
    if end:
        yield (
            "failing" if found.verdict == "failed" else "at the end",
            f"From {_described(end[0])}. {_reason(end)}".strip(),
        )
    skips = found.last_skips + sum(point.skips for point in end)
    if skips:
        yield "skipped", f"{skips} update(s) {'since then' if earlier else 'from the start'}."
    passing = [point for point in earlier if point.state is State.BAD_LOSS]
    if passing:
        ctc = " CTC alone was infinite there, most likely from texts that are too long for their audio."
        yield (
            "passing",
            f"The loss was not finite at {_places(passing)}, and then came back."
            + ctc * all(each.report.is_ctc_alone for each in passing),
        )
    if found.runaway:
        yield "diverged", f"The loss has run away from its level of {found.runaway.level:.3g}. Lower the learning rate."
    if found.has_not_learned:
        yield "not learned", "The last error rate on held-out data is at chance."


def _reason(end: list[Point]) -> str:
    first = end[0].report
    if end[0].state is State.SKIPPING:
        if first.loss is None:
            return "Most updates are skipped."
        return "Most updates are skipped. The loss is finite, which points at the backward pass."
    if end[0].state is State.OFTEN_SKIPPING:
        return "Many updates are skipped. If the run accumulates gradients, that may be most of them."
    if end[0].state is State.LOW_SCALE:
        return "The loss scale has collapsed."
    if first.spoilt and math.isfinite(first.loss or 0):
        return f"Not finite: {', '.join(first.spoilt)}."
    if end[0].state is State.BAD_NORM:
        return "A non-finite norm beside a finite loss is a skipped update, if a loss scaler is in use."
    if first.loss == 0:
        return "The Trainer logs a NaN loss as 0."
    if first.has_stepped:
        return "Nothing was skipped, so the weights are probably corrupted."
    return ""


def _of_evaluations(points: list[Point]) -> Rows:
    end = unhealthy_end(points)
    if end:
        good = points[: -len(end)]
        back = f"The last finite one is at {good[-1].report.place}." if good else "No checkpoint is known to be good."
        yield "held out", f"The evaluation is not finite from {_described(end[0])}. {back}"
    elif bad := [point for point in points if point.state is not State.HEALTHY]:
        yield "held out", f"The evaluation was not finite at {_places(bad)}, but the last one is."


def _course(log: Log) -> str:
    by_line = log.scales
    scales = [scale for _, scale in by_line]
    if not scales:
        return "The log has no loss scale: either none is used, as in bf16 and fp32, or it is not logged."
    falls = next((number for number in range(len(scales) - 1, 0, -1) if scales[number] > scales[number - 1]), 0)
    course = f"It starts at {scales[0]:g}, is {max(scales):g} at its highest, and ends at {scales[-1]:g}."
    if 0 < scales[-1] <= scales[falls] / 16 < math.inf:
        halvings = math.log2(scales[falls] / scales[-1])
        course += f" From line {by_line[falls][0]} it halves {halvings:.0f} times and never rises again."
    return course


def _of_messages(log: Log) -> Rows:
    for message, lines in log.messages.items():
        yield "message", f'"{message.text}", {len(lines)} time(s) from line {lines[0]}. {message.meaning}'
    for probe in list(dict.fromkeys(event for _, event in log.events if isinstance(event, Probe)))[:_MOST_LISTED]:
        if probe.is_forward_infinity and not probe.module:
            words = "It is the whole model's output, so it is likely the -inf that masks a logit, and harmless."
        elif probe.is_forward_infinity:
            words = "If it masks scores or logits with -inf, that is harmless. If it does not, it has overflowed."
        else:
            words = "That is where a hook first met a bad value. It may have come from an operation before it."
        yield "hook", f"The trainer names {probe.module or 'the top level'}. {words}"
    if log.error:
        yield "error", f"Line {log.error[0]}: {log.error[1]}"


def log_report(log: Log, found: Judgement) -> str:
    rows = [*_of_training(found), *_of_evaluations(found.evaluations), ("scale", _course(log)), *_of_messages(log)]
    rows.append(("unknown", "A log cannot tell in which operation a value first appeared, or whether fp32 would pass."))
    return "\n".join(
        [
            f"A log of {log.trainer.name}. {_VERDICTS[found.verdict]}",
            *(labelled(*row) for row in rows),
            "  To find out, go on from the last good checkpoint under the watch:",
            f"    nanbench watch -- {log.trainer.command}",
        ]
    )


def log_data(log: Log, found: Judgement) -> dict[str, Any]:
    def plain(point: Point) -> dict[str, Any]:
        values = {name: getattr(point.report, name) for name in ("place", "loss", "norm", "scale")} | {
            "line": point.line
        }
        return {
            name: str(each) if isinstance(each, float) and not math.isfinite(each) else each
            for name, each in values.items()
        }

    healthy = found.points[: len(found.points) - len(unhealthy_end(found.points))]
    return {
        "trainer": log.trainer.name,
        "verdict": found.verdict,
        "last_healthy": plain(healthy[-1]) if healthy else None,
        "points": list(map(plain, found.points)),
        "evaluations": list(map(plain, found.evaluations)),
        "messages": {message.text: lines for message, lines in log.messages.items()},
    }
