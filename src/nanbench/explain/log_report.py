"""What a log shows, what it cannot, and what to run next."""

import math
from collections.abc import Iterator

from nanbench.explain.logs import MESSAGES, Log, Point
from nanbench.findings.diagnosis import labelled
from nanbench.precision.scaling import SUNK_SCALE

_FATAL = ("Minimum loss", "gradients are Nan", "The gradients at all", "grad_scale is too", "Attempting")
_SKIPS_IN_A_ROW = 25  # more than any scaler needs to come down from its first scale


def _described(point: Point) -> str:
    values = {"loss": point.loss, "gradient norm": point.norm, "loss scale": point.scale}
    return f"{point.place} (line {point.line}): " + ", ".join(
        f"{name} {value:g}" for name, value in values.items() if value is not None
    )


def _first_of_last_failures(log: Log) -> int:
    """The place of the first point in the unhealthy run at the end. A bad point that it recovers from is a skip."""
    return next((number for number in range(len(log.points), 0, -1) if log.points[number - 1].is_healthy), 0)


def _course(log: Log) -> str:
    scales = [scale for _, scale in log.scales]
    if not scales:
        return "The log has no loss scale: either none is used, as in bf16 and fp32, or it is not logged."
    falls = next((number for number in range(len(scales) - 1, 0, -1) if scales[number] > scales[number - 1]), 0)
    course = f"It starts at {scales[0]:g}, is {max(scales):g} at its highest, and ends at {scales[-1]:g}."
    if 0 < scales[-1] <= scales[falls] / 16:
        halvings = math.log2(scales[falls] / scales[-1])
        course += f" From line {log.scales[falls][0]} it halves {halvings:.0f} times and never rises again."
    return course


def _rows(log: Log, first_bad: int) -> Iterator[tuple[str, str]]:
    yield (
        "healthy",
        f"Last at {_described(log.points[first_bad - 1])}." if first_bad else "No line shows a healthy update.",
    )
    for point in log.points[first_bad:][:1]:
        zero = " The Trainer logs a NaN loss as 0." if point.loss == 0 and log.trainer.name == "the Trainer" else ""
        yield "failing", f"From {_described(point)}.{zero}"
    yield "scale", _course(log)
    for message, lines in log.messages.items():
        yield "message", f'"{message}", {len(lines)} time(s) from line {lines[0]}. {MESSAGES[message]}'
    for probe in dict.fromkeys(log.probes):
        if probe.is_forward_infinity and not probe.module:
            words = "It is the whole model's output, so it is likely the -inf that masks a logit, and harmless."
        elif probe.is_forward_infinity:
            words = "If it masks scores or logits with -inf, that is harmless. If it does not, it has overflowed."
        else:
            words = "That is where a hook first met a bad value. It may have been born in an operation before it."
        yield "hook", f"The trainer names {probe.module or 'the top level'}. {words}"


def log_report(log: Log) -> str:
    first_bad, last_line = _first_of_last_failures(log), log.points[-1].line if log.points else 0
    has_sunk = bool(log.scales) and log.scales[-1][1] < SUNK_SCALE
    skips = sum(line > last_line for lines in log.messages.values() for line in lines)
    ends_badly = any(point.loss == 0 or not math.isfinite(point.loss or 0) for point in log.points[first_bad:])
    has_failed = (
        ends_badly
        or has_sunk
        or len(log.points) - first_bad > 1
        or skips >= _SKIPS_IN_A_ROW
        or any(message.startswith(_FATAL) for message in log.messages)
    )
    whose = f"A log of {log.trainer.name}" if log.points else "A log with no line of progress"
    rows = [
        *_rows(log, first_bad),
        (
            "unknown",
            "A log cannot tell in which operation a value was born, on which samples, or whether fp32 would hold.",
        ),
    ]
    command = f"nanbench watch -- {log.trainer.command if log.points else 'COMMAND'}"
    return "\n".join(
        [
            f"{whose}. {'The run has failed.' if has_failed else 'It shows no lasting failure.'}",
            *(labelled(*row) for row in rows),
            "  To find out, go on from the last good checkpoint under the watch:",
            f"    {command}",
        ]
    )
