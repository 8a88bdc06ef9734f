"""Reading the log of a dead run: of fairseq, ESPnet, icefall, Lightning or the Hugging Face Trainer."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nanbench.errors import InputError
from nanbench.files import parse_json, split_lines

MAX_LOG_BYTES, _LONGEST_LINE = 200 * 2**20, 2000
_NUMBER = r"""["']?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?i:nan|inf))(?!\w)"""


def _field(*names: str) -> re.Pattern[str]:
    return re.compile(rf"""(?<![\w/])["']?(?:{"|".join(names)})["']?(?: *[=:] *| ){_NUMBER}""")


@dataclass(frozen=True)
class Trainer:
    name: str
    report: re.Pattern[str]  # a line of progress; its groups name the place in the run
    place: str
    command: str


_TRAINERS = (
    Trainer("fairseq", re.compile(r"\btrain(?:_inner)?\b.*?num_updates\W+(\d+)"), "update {}", "fairseq-train …"),
    Trainer(
        "ESPnet",
        re.compile(r"(\d+)epoch:train:\d+-(\d+)batch:"),
        "epoch {}, batch {}",
        "python -m espnet2.bin.asr_train …",
    ),
    Trainer(
        "icefall", re.compile(r"Epoch (\d+), batch (\d+),.*loss\["), "epoch {}, batch {}", "python zipformer/train.py …"
    ),
    Trainer(
        "Lightning",
        re.compile(r"Epoch (\d+)(?:/\d+)?[: ].*?(\d+)/(?:\d+|\?).*loss\w*[=:]"),
        "epoch {}, batch {}",
        "python train.py …",
    ),
    Trainer(
        "the Trainer",
        re.compile(r"""\{['"]loss['"]: .*['"]epoch['"]: ['"]?([\d.e-]+)"""),
        "epoch {}",
        "python train.py …",
    ),
)
_LOSS, _NORM = _field("loss", "train[_/]loss(?:_step)?"), _field("gnorm", "grad_norm", "train_gnorm")
_SCALE = _field(
    "(?:train_)?loss_scale",
    "grad_scale",
    "setting loss scale to",
    "Grad scale is small",
    "grad_scale is too small, exiting",
)
_PROBE = re.compile(
    r"(NaN|Inf) detected in output of ([\w.]*),.*?\b(forward|backward)\b|The sum of (\S+) is not finite"
)
MESSAGES = {
    "gradient overflow detected": "The scaler skipped an update and halved the loss scale. A few of these are normal. "
    "A run of them with no update between is a fault that no scale cures.",
    "Minimum loss scale reached": "Every update overflowed until the scale hit its floor, "
    "so the value does not depend on "
    "the scale. It is usually born in the forward pass, and a lower rate or clipping need not help.",
    "gradients are Nan/Inf": "A gradient was not finite with no scaler to skip it.",
    "The grad norm is": "ESPnet skipped that update. "
    "Under AMP a few are the scaler's normal skips; an unbroken run is a fault.",
    "The gradients at all steps are invalid": "Every update of an epoch was skipped, so ESPnet stopped.",
    "Grad scale is small": "The loss scale has sunk far below what a healthy run needs.",
    "grad_scale is too small": "Every update overflowed until icefall gave up, so no scale cures it.",
    "Attempting to unscale FP16 gradients": "The weights are in fp16. A scaler needs them in fp32, under autocast.",
}


@dataclass(frozen=True)
class Point:
    place: str
    line: int
    loss: float | None
    norm: float | None = None
    scale: float | None = None

    @property
    def is_healthy(self) -> bool:
        """A loss of exactly 0 is how the Trainer logs a NaN."""
        return all(math.isfinite(value) for value in (self.loss, self.norm) if value is not None) and self.loss != 0


@dataclass(frozen=True)
class Probe:
    """A module that the trainer's own hooks named."""

    module: str
    is_forward_infinity: bool


@dataclass
class Log:
    trainer: Trainer
    points: list[Point] = field(default_factory=list)
    scales: list[tuple[int, float]] = field(default_factory=list)  # by line
    messages: dict[str, list[int]] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)


def _value(pattern: re.Pattern[str], line: str) -> float | None:
    return float(found[1]) if (found := pattern.search(line)) else None


def _as_lines(path: Path, lines: list[str]) -> Iterator[str]:
    """trainer_state.json and Lightning's metrics.csv, as those trainers would have printed them."""
    if any('"log_history"' in line for line in lines) and lines[0].lstrip().startswith("{"):
        state = parse_json("\n".join(lines), path)
        history = state.get("log_history") if isinstance(state, dict) else None
        yield from (
            str({"loss": entry["loss"]} | entry)
            for entry in history or []
            if isinstance(entry, dict) and "loss" in entry
        )
    elif {"epoch", "step"} <= set(lines[0].split(",")):
        yield ""
        for row in csv.DictReader(line[:_LONGEST_LINE] for line in lines):
            values = ", ".join(f"{name}={value}" for name, value in row.items() if value)
            yield f"Epoch {row['epoch']}: {row['step']}/? {values}"
    else:
        yield from lines


def read_log(path: Path) -> Log:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise InputError(
            f"{path}: larger than the limit of {MAX_LOG_BYTES >> 20} MB for a log. Give its end: tail -n 100000"
        )
    lines = [line[:_LONGEST_LINE].replace("\xa0", " ") for line in _as_lines(path, split_lines(path))]
    with_loss = [line for line in lines if "loss" in line][:2000]
    trainer = max(_TRAINERS, key=lambda trainer: sum(bool(trainer.report.search(line)) for line in with_loss))
    log = Log(trainer)
    for number, line in enumerate(lines, 1):
        if "loss" in line and (found := trainer.report.search(line)) and (loss := _value(_LOSS, line)) is not None:
            log.points.append(
                Point(trainer.place.format(*found.groups()), number, loss, _value(_NORM, line), _value(_SCALE, line))
            )
        if "scale" in line and (scale := _value(_SCALE, line)) is not None:
            log.scales.append((number, scale))
        for message in (message for message in MESSAGES if message in line):
            log.messages.setdefault(message, []).append(number)
        if ("detected in" in line or "not finite" in line) and (probe := _PROBE.search(line)):
            log.probes.append(Probe(probe[4] or probe[2], probe[1] == "Inf" and probe[3] == "forward"))
    if not (log.points or log.messages):
        known = ", ".join(trainer.name for trainer in _TRAINERS)
        raise InputError(f"{path}: no training log of {known}. Run the training again under: nanbench watch -- COMMAND")
    return log
