"""Reading a log: by its shape, and with a trainer's module for what is particular to that trainer."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nanbench.errors import InputError
from nanbench.explain.event_files import event_files, event_records
from nanbench.explain.events import Event, Message, Report, Skip, Trainer, first, named
from nanbench.explain.shapes import Terms, reports_of
from nanbench.explain.tables import table_records
from nanbench.explain.terms import Record, terms_of
from nanbench.explain.text import LONGEST_LINE, Line, numbered, text_of
from nanbench.explain.trainers import ANY_SCRIPT, TRAINERS
from nanbench.explain.trainers.any_script import alarm_in
from nanbench.files import parse_json

_LINES_TO_CHOOSE_BY = 2000
_MOST_LINES = 200_000  # of a longer log, the ordinary lines are thinned
_MESSAGES = {each.text: (trainer, each) for trainer in (*TRAINERS, ANY_SCRIPT) for each in trainer.messages}
_ERROR = re.compile(r"^(?:\[\w+\]: )?([\w.]*(?:Error|Exception))\b:?.*")
_WORDS = ("oss", "OSS", "Error", "Exception", "kipping", "accum_grad", *_MESSAGES)
_any_message = re.compile("|".join(map(re.escape, _MESSAGES))).search
_is_unusual = re.compile(r"(?i)\b(nan|inf|null)\b|error|exception|skip|overflow|val").search
_sunk_scale = named("Grad scale is small", "grad_scale is too small, exiting")
_accumulation = first(r"\baccum_grad\W+(\d+)")


@dataclass
class Log:
    """`trainer` is the one that surely wrote it, or else any script."""

    trainer: Trainer
    events: list[tuple[int, Event]] = field(default_factory=list)  # each with its line
    messages: dict[Message, list[int]] = field(default_factory=dict)
    error: Line | None = None  # the last that Python printed
    accumulation: int | None = None  # batches in an update, where the log says
    sunk_scales: list[tuple[int, float]] = field(default_factory=list)  # that a message gives

    @property
    def scales(self) -> list[tuple[int, float]]:
        """A line that rounds a small scale to 0 gives way to the messages, which print it whole."""
        has_exact = any(isinstance(event, Skip) and event.scale for _, event in self.events)
        given = ((line, event.scale) for line, event in self.events if isinstance(event, Report | Skip))
        known = [(line, scale) for line, scale in given if scale or (scale == 0 and not has_exact)]
        merged = sorted([*known, *self.sunk_scales], key=lambda each: each[0])
        return [each for place, each in enumerate(merged) if not place or merged[place - 1][1] != each[1]]


def read_log(path: Path) -> Log:
    log = _of_records(event_records(path)) if event_files(path) else _of_text(text_of(path), path)
    if not (log.events or log.messages):
        how = "Run the training under: nanbench watch -- COMMAND"
        raise InputError(f"{path}: no training log, as no line has a loss. {how}")
    return log


def _of_records(records: list[Record]) -> Log:
    return Log(ANY_SCRIPT, list(reports_of(records)))


def _of_text(text: str, path: Path) -> Log:
    # A pasted trainer_state.json may have words around it.
    start = re.search(r"^\s*\{", text, re.MULTILINE) if '"log_history"' in text else None
    if start:
        state = parse_json("\n" * text.count("\n", 0, start.start()) + text[start.start() : text.rfind("}") + 1], path)
        entries = state.get("log_history") if isinstance(state, dict) else None
        return _of_lines([(0, str(entry)) for entry in entries or ()], text)
    if re.match(r'\s*\[\s*\{\s*"', text):
        return _of_lines([(0, json.dumps(entry)) for entry in parse_json(text, path)], text)
    lines = text.split("\n" if "\n" in text else "\r")
    records = table_records([line[:LONGEST_LINE].partition("\r")[0] for line in lines])
    if records is not None:
        return _of_records(records)
    is_wanted = re.compile("|".join(map(re.escape, (word for word in _WORDS if word in text))) or "$^").search
    return _of_lines(_thinned([line for line in numbered(lines) if is_wanted(line[1])]), text)


def _thinned(lines: list[Line]) -> list[Line]:
    """The start and the end stay whole, and so does each unusual line with the one before it."""
    every = len(lines) // _MOST_LINES + 1
    if every == 1:
        return lines
    kept = set(range(0, len(lines), every))
    kept.update(range(_LINES_TO_CHOOSE_BY), range(len(lines) - _LINES_TO_CHOOSE_BY, len(lines)))
    for place, (_, line) in enumerate(lines):
        if place and _is_unusual(line):
            kept.update((place - 1, place))
    return [lines[place] for place in sorted(kept)]


def _of_lines(lines: list[Line], text: str) -> Log:
    log = Log(ANY_SCRIPT)
    others = [(number, line) for number, line in lines if not _took_message(log, number, line)]
    reader = _reader_of(others[:_LINES_TO_CHOOSE_BY])
    if reader:
        reports = list(_read_by(reader, others))
    else:
        reports = list(reports_of(Record(number, terms_of(line)) for number, line in others))
    log.events = sorted([*log.events, *_without_repeats(reports)], key=lambda each: each[0])
    candidates = [reader] if reader else TRAINERS
    sample = "\n".join([text[:LONGEST_LINE], *(line for _, line in lines[:_LINES_TO_CHOOSE_BY])])
    log.trainer = next((each for each in candidates if re.search(each.signature, sample)), ANY_SCRIPT)
    return log


def _reader_of(lines: list[Line]) -> Trainer | None:
    """Gives the trainer that reads the most lines."""
    counts = [sum(any(trainer.reports(line)) for _, line in lines) for trainer in TRAINERS]
    return TRAINERS[counts.index(max(counts))] if max(counts) else None


def _took_message(log: Log, number: int, line: str) -> bool:
    """Notes a line that is a message, an error or a setting."""
    accumulation = "accum_grad" in line and _accumulation(line)
    if accumulation:
        log.accumulation = int(accumulation)
        return True
    found = _any_message(line)
    if found:
        trainer, message = _MESSAGES[found[0]]
        event = trainer.warnings(line)
    elif "E" in line and _ERROR.match(line) and not alarm_in(line):
        log.error = number, line[:200]
        return True
    elif alarm := alarm_in(line):
        message, event = alarm
    else:
        return False
    log.messages.setdefault(message, []).append(number)
    if event is not None:
        log.events.append((number, event))
    scale = _sunk_scale(line)
    if scale is not None:
        log.sunk_scales.append((number, scale))
    return True


def _read_by(trainer: Trainer, lines: Iterable[Line]) -> Iterator[tuple[int, Report]]:
    """The trainer knows the place and the total. Every other term of the line is read by its shape."""
    memory = Terms()
    for place, (number, line) in enumerate(lines):
        reports = list(trainer.reports(line))
        is_read = reports and (place < _LINES_TO_CHOOSE_BY or _is_unusual(line))
        terms = terms_of(line) if is_read else {}
        for report in reports:
            spoilt = memory.spoilt(terms, is_evaluation=report.is_evaluation)
            yield number, report._replace(spoilt=spoilt)


def _without_repeats(reports: list[tuple[int, Report]]) -> Iterator[tuple[int, Report]]:
    """A progress bar shows the same again and again."""
    last: dict[bool, str] = {}
    for number, report in reports:
        shown = repr(report._replace(batches=None))
        if last.get(report.is_evaluation) != shown or report.place == "a line":
            yield number, report
        last[report.is_evaluation] = shown
