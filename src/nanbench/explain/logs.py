"""Reading a log as a killed job, a requeued one or logrotate left it."""

import csv
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from nanbench.errors import InputError
from nanbench.explain.events import Event, Message, Report, Skip, Trainer, named
from nanbench.explain.trainers import PLAIN, TRAINERS
from nanbench.files import parse_json, without_colours

MAX_LOG_BYTES = 200 * 2**20
_LONGEST_LINE, _LINES_TO_CHOOSE_BY, _MOST_EVENTS = 4000, 2000, 200_000
_MESSAGES = {message.text: (trainer, message) for trainer in (*TRAINERS, PLAIN) for message in trainer.messages}
_ERROR = re.compile(r"^(?:\[\w+\]: )?([\w.]*(?:Error|Exception))\b:?.*")
_WORDS = ("oss", "OSS", "Error", "Exception", *_MESSAGES)
_sunk_scale = named("Grad scale is small", "grad_scale is too small, exiting")
Line = tuple[int, str]


@dataclass
class Log:
    trainer: Trainer
    events: list[tuple[int, Event]] = field(default_factory=list)  # each with its line
    scales: list[tuple[int, float]] = field(default_factory=list)
    messages: dict[Message, list[int]] = field(default_factory=dict)
    error: Line | None = None  # the last that Python printed


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path}: larger than the limit of {MAX_LOG_BYTES >> 20} MB for a log. Give its end: tail -n 100000"
    )


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise _too_large(path)
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:  # unlike gzip's own reader, this keeps what comes before the place where a file was cut off
            parts, rest = list[bytes](), data
            while rest.startswith(b"\x1f\x8b") and sum(map(len, parts)) <= MAX_LOG_BYTES:
                parts.append((stream := zlib.decompressobj(wbits=31)).decompress(rest, MAX_LOG_BYTES + 1))
                rest = stream.unused_data
        except zlib.error as error:
            raise InputError(f"{path}: a damaged gzip file ({error}).") from None
        if len(data := b"".join(parts)) > MAX_LOG_BYTES:
            raise _too_large(path)
    return data.decode(json.detect_encoding(data.lstrip(b"\0")), errors="replace")


def _of_table(lines: list[str]) -> Iterator[Line] | None:
    """Such as Lightning's metrics.csv, as lines of names and values."""
    cut = (line[:_LONGEST_LINE].partition("\r")[0] for line in lines)
    for number, header in enumerate(islice(cut, 10)):
        delimiter = max(",;\t", key=header.count)
        names = [name.strip().lower() for name in next(csv.reader([header], delimiter=delimiter), [])]
        if (
            len(names) > 1
            and any("loss" in name for name in names)
            and all(re.fullmatch(r"[a-z_][\w/. -]*|", name) and not re.search(r" [\d.]", name) for name in names)
        ):
            rows = csv.reader(cut, delimiter=delimiter)
            return ((at, _row_text(dict(zip(names, row, strict=False)))) for at, row in enumerate(rows, number + 2))
    return None


def _row_text(row: dict[str, str]) -> str:
    values = {name: value.strip().replace(",", ".") for name, value in row.items() if value.strip()}
    start = f"Epoch {values['epoch']}: {values['step']}/? " if {"epoch", "step"} <= values.keys() else ""
    return start + ", ".join(f"{name}={value}" for name, value in values.items())


def _lines(path: Path) -> Iterator[Line]:
    """Those that may say something. A progress bar's redrawings all have the number of their line."""
    text = without_colours(_text(path)).replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")
    # A pasted trainer_state.json may have words around it.
    start = re.search(r"^\s*\{", text, re.MULTILINE) if '"log_history"' in text else None
    if start:
        state = parse_json("\n" * text.count("\n", 0, start.start()) + text[start.start() : text.rfind("}") + 1], path)
        entries = state.get("log_history") if isinstance(state, dict) else None
        return ((0, str(entry)) for entry in entries or ())
    lines = text.split("\n" if "\n" in text else "\r")
    parts = ((number, part[:_LONGEST_LINE]) for number, line in enumerate(lines, 1) for part in line.split("\r"))
    wanted = re.compile("|".join(map(re.escape, (word for word in _WORDS if word in text))) or "$^").search
    return _of_table(lines) or (line for line in parts if wanted(line[1]))


def _trainer_of(lines: Iterable[Line]) -> Trainer:
    reports, messages, has_plain = Counter[int](), Counter[int](), False
    for _, line in lines:
        reports.update(place for place, trainer in enumerate(TRAINERS) if list(trainer.reports(line)))
        messages.update(
            place for place, trainer in enumerate(TRAINERS) if any(each.text in line for each in trainer.messages)
        )
        has_plain = has_plain or any(PLAIN.reports(line))
    counts = reports or (Counter() if has_plain else messages)
    return [*TRAINERS, PLAIN][max(sorted(counts), key=counts.__getitem__, default=len(TRAINERS))]


def read_log(path: Path) -> Log:
    lines = _lines(path)
    log = Log(_trainer_of(start := list(islice(lines, _LINES_TO_CHOOSE_BY))))
    any_message = re.compile("|".join(map(re.escape, _MESSAGES))).search
    last: dict[bool, Report] = {}
    for number, line in chain(start, lines):
        if found := any_message(line):
            _add_message(log, number, line, *_MESSAGES[found[0]])
        elif "E" in line and _ERROR.match(line):
            log.error = number, line[:200]
        else:
            for report in log.trainer.reports(line):
                if last.get(report.is_evaluation) != report:  # a bar shows the same again and again
                    _add_report(log, number, last.setdefault(report.is_evaluation, report), report)
                    last[report.is_evaluation] = report
    if not (log.events or log.messages):
        raise InputError(
            f"{path}: no training log, as no line has a loss. Run the training under: nanbench watch -- COMMAND"
        )
    return log


def _add_message(log: Log, number: int, line: str, trainer: Trainer, message: Message) -> None:
    log.messages.setdefault(message, []).append(number)
    if (event := trainer.warnings(line)) is not None:
        log.events.append((number, event))
    if (scale := event.scale if isinstance(event, Skip) else _sunk_scale(line)) is not None:
        log.scales.append((number, scale))


def _add_report(log: Log, number: int, before: Report, report: Report) -> None:
    if report.scale is not None and (not log.scales or log.scales[-1][1] != report.scale):
        log.scales.append((number, report.scale))
    # Of a very long log, a run of alike lines keeps only its last.
    is_alike = len(log.events) > _MOST_EVENTS and log.events[-1][1] is before and before.rank == report.rank
    if is_alike and _is_ordinary(before) and _is_ordinary(report):
        log.events.pop()
    log.events.append((number, report))


def _is_ordinary(report: Report) -> bool:
    return 0 < abs((report.loss or 0) + (report.norm or 0)) < float("inf")
