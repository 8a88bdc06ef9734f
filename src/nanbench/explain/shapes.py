"""From the named numbers of any log to its reports. Their names say which is a step, a loss, a norm or a scale."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache

from nanbench.explain.events import Report
from nanbench.explain.terms import Record

_USUAL = 3  # records of one shape, beside which a lone one of another is a setting or a summary


class Role(Enum):
    """This is what a named number stands for."""

    EPOCH = auto()
    STEP = auto()
    RANK = auto()
    SCALE = auto()
    NORM = auto()
    OTHER = auto()  # it says nothing of the run's health
    LOSS = auto()
    ERROR_RATE = auto()
    TERM = auto()  # of no known meaning, as a part of the loss may be


_OF_SETTINGS = r"best|min|lowest|weights?|lambda|coef\w*|factor|lr|rate|time|eta|num|size|patience"
_ROLES = {
    Role.OTHER: rf"(.*_)?({_OF_SETTINGS})(_.*)?(?<!updates)(?<!error_rate)",
    Role.EPOCH: r"(\w+_)?epochs?(?<!loss_epoch)",
    Role.STEP: r"(?!.*loss)(\w+_)?(steps?|it|iters?|iteration|updates?|batch|progress)(_in_\w+|_idx)?",
    Role.RANK: r"(local_|global_)?rank",
    Role.SCALE: r"(\w+_)?((loss|grad|amp)_?scaler?|scaler)|scale",
    Role.NORM: r"(\w+_)?(gnorm|grad\w*norm)(_\w+)?",
    Role.LOSS: r".*loss.*",
    Role.ERROR_RATE: r"(\w+_)?(wer|cer|error_rate)",
}
_METRIC = re.compile(r"(\w+_)?(acc\w*|ppl|perplexity|bleu|f1|recall|precision|auc|mem\w*)(_\w+)?")
_HELD_OUT = re.compile(r"(^|_)(val|valid|validation|eval|dev|cv|test)(_|$)")
_TOTAL = re.compile(r"((train|training|total|reduced|val|valid|validation|eval)_)*loss(_step|_train|_total|_val)?")


@cache
def role_of(name: str) -> Role:
    role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), Role.TERM)
    if role is Role.TERM and _METRIC.fullmatch(name):
        return Role.OTHER
    return role


@cache
def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(name))


class Terms:
    """A term that has never been finite is one that the run does not use, as ESPnet prints those."""

    def __init__(self) -> None:
        self._were_finite: set[str] = set()

    def spoilt(self, terms: dict[str, float], *, is_evaluation: bool) -> tuple[str, ...]:
        own = {name: value for name, value in terms.items() if role_of(name) in (Role.LOSS, Role.TERM)}
        self._were_finite.update(name for name, value in own.items() if math.isfinite(value))
        bad = (name for name, value in own.items() if not math.isfinite(value) and name in self._were_finite)
        return tuple(name for name in bad if is_held_out(name) == is_evaluation)


def reports_of(records: Iterable[Record]) -> Iterator[tuple[int, Report]]:
    """A record without a place counts only in a log that has no places."""
    with_loss = [each for each in records if any(role_of(name) is Role.LOSS for name in each.terms)]
    has_places = any(_place(each.terms) for each in with_loss)
    shapes = Counter(_shape(each) for each in with_loss)
    has_usual = max(shapes.values(), default=0) >= _USUAL
    memory = Terms()
    last_steps: dict[object, float] = {}
    for record in with_loss:
        for report in _reports(record.terms, memory, last_steps):
            is_finite = math.isfinite(report.loss or 0) and not report.spoilt
            is_lone = has_usual and shapes[_shape(record)] == 1
            if not is_finite or report.is_evaluation or not (is_lone or (has_places and not _place(record.terms))):
                yield record.line, report


def _shape(record: Record) -> frozenset[str]:
    return frozenset(
        name for name in record.terms if role_of(name) in (Role.LOSS, Role.STEP, Role.EPOCH) and not is_held_out(name)
    )


def _named(terms: dict[str, float], role: Role) -> dict[str, float]:
    return {name: value for name, value in terms.items() if role_of(name) is role}


def _step(terms: dict[str, float]) -> float | None:
    """Of several counts, the whole run's is meant."""
    steps = _named(terms, Role.STEP)
    names = sorted(steps, key=lambda name: (not name.startswith(("global", "total")), name == "progress"))
    if names and math.isfinite(steps[names[0]]):
        return steps[names[0]]
    return None


def _place(terms: dict[str, float]) -> str:
    epoch = next(iter(_named(terms, Role.EPOCH).values()), None)
    counts = {"epoch": epoch, "step": _step(terms)}
    return ", ".join(f"{word} {count:.10g}" for word, count in counts.items() if count is not None)


def _reports(terms: dict[str, float], memory: Terms, last_steps: dict[object, float]) -> Iterator[Report]:
    place = _place(terms) or "a line"
    rank = next((f"{value:g}" for value in _named(terms, Role.RANK).values()), None)
    losses = _named(terms, Role.LOSS)
    rates = _named(terms, Role.ERROR_RATE)
    for is_evaluation in (False, True):
        own = {name: value for name, value in losses.items() if is_held_out(name) == is_evaluation}
        if not own:
            continue
        name = next((name for name in own if _TOTAL.fullmatch(name)), next(iter(own)))
        report = Report(place, own[name], rank=rank, is_evaluation=is_evaluation)
        report = report._replace(spoilt=memory.spoilt(terms, is_evaluation=is_evaluation))
        if is_evaluation:
            yield report._replace(error_rate=next((rates[each] for each in rates if is_held_out(each)), None))
            continue
        step = _step(terms)
        stream = name, step is None
        steps_since = step - last_steps.get((stream, rank), step - 1) if step is not None else 0
        last_steps[stream, rank] = step or 0
        norms = _named(terms, Role.NORM).values()
        yield report._replace(
            norm=next((norm for norm in norms if not math.isfinite(norm)), next(iter(norms), None)),
            scale=next(iter(_named(terms, Role.SCALE).values()), None),
            batches=1 if steps_since == 1 else None,
            stream=stream,
        )
