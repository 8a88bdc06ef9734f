"""What a line of any trainer's log can say."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

NUMBER = r"""(?:tensor\()?["']?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?))(?![\w%])"""


class Report(NamedTuple):
    """This is a line of progress."""

    place: str
    loss: float | None
    norm: float | None = None
    scale: float | None = None
    rank: str | None = None
    is_evaluation: bool = False
    is_ctc_alone: bool = False  # its other losses are finite
    batches: int | None = None  # that it covers, where skipped ones are left out of its means
    has_stepped: bool | None = None  # where it says
    hides_nan: bool = False  # a NaN loss is logged as 0
    spoilt: tuple[str, ...] = ()  # its terms that were finite before, and are not now
    error_rate: float | None = None
    stream: object = None  # lines of another kind, such as an epoch's means, are judged apart


class Skip(NamedTuple):
    """This is an update that was not taken."""

    scale: float | None = None  # from now on
    rank: str | None = None
    is_at_floor: bool = False


class Probe(NamedTuple):
    """This is a module that the trainer's own hooks named."""

    module: str
    is_forward_infinity: bool


class Message(NamedTuple):
    """This is one of a trainer's own messages, with what it means."""

    text: str  # as the log has it
    meaning: str
    is_fatal: bool = False


Event = Report | Skip | Probe


@dataclass(frozen=True)
class Trainer:
    """This is what is particular to one trainer's logs."""

    name: str
    signature: str  # a pattern that only its logs have
    reports: Callable[[str], Iterable[Report]]  # of one line that has the word "loss", or an iteration's number
    command: str = "python train.py …"
    warnings: Callable[[str], Skip | Probe | None] = lambda _: None  # of one line that has one of its messages
    messages: list[Message] = field(default_factory=list)


def named(*names: str) -> Callable[[str], float | None]:
    """Reads the number after one of these names, which are patterns."""
    pattern = re.compile(rf"""(?<![\w/])(?:{"|".join(names)})["']?(?: *[=:] *| +){NUMBER}""", re.IGNORECASE)
    return lambda line: float(found[1]) if (found := pattern.search(line)) else None


def first(pattern: str) -> Callable[[str], str | None]:
    search = re.compile(pattern).search
    return lambda line: found[1] if (found := search(line)) else None
