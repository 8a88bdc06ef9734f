"""Finding records, and refusing any that is damaged."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from nanbench.bench.config.settings import validated
from nanbench.bench.records import FORMAT
from nanbench.bench.scoring.wer import WordErrors
from nanbench.errors import InputError
from nanbench.files import read_json, require_format

# What else nanbench writes as JSON, which a search for records passes over.
_NOT_RECORDS = {
    f"{name}.json"
    for name in ("summary", "skipped", "state", "dataset_info", "dataset_dict", "incident", "index", "pretrained")
}


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Score(_Part):
    split: str
    subset: str | None
    condition: str
    reading: str
    tally: list[tuple[NonNegativeInt, NonNegativeInt, PositiveInt]]


class SplitSize(_Part):
    utterances: int
    seconds: float
    lost: int


class Splits(_Part):
    train: SplitSize
    test: SplitSize


class Data(_Part):
    fingerprint: str
    synthetic: bool
    splits: Splits


class Cause(_Part):
    phase: str | None
    module: str | None
    op: str | None
    fails_in_fp32: bool | None
    remedies: list[str]
    explanation: str = ""


class Record(_Part):
    """The keys that tables use."""

    protocol: int
    recipe: str
    variant: str
    precision: Literal["fp32", "bf16", "fp16"]
    size: str
    stress: float
    seed: int
    corpus: str
    outcome: Literal["finished", "diverged", "stalled"]
    updates: int
    budget: int
    full_budget: int
    scores: list[Score]
    peaks: dict[str, float]
    diagnosis: Cause | None = None
    audio_seconds_per_second: float | None
    other_busy_cores: float | None
    peak_memory_mb: float
    emulated: bool
    hardware: str
    data: Data
    overrides: dict[str, Any]
    settings_key: str
    key: str
    reason: str | None
    curves: dict[str, list[float | None]]

    @property
    def on_cpu(self) -> bool:
        return self.hardware.endswith((" thread", " threads"))

    @property
    def is_short(self) -> bool:
        return self.budget < self.full_budget

    @property
    def is_full(self) -> bool:
        """Whether its WER is what the recipe can reach."""
        return not self.is_short and self.stress == 1

    def errors(self) -> WordErrors | None:
        """On the clean test split, by the system's first reading."""
        tests = (score for score in self.scores if (score.split, score.condition) == ("test", "clean"))
        errors = WordErrors.from_tally(next((score.tally for score in tests), ()))
        return errors if errors.words else None


def _files(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.is_dir():
            yield place
            continue
        for path in sorted(place.rglob("*.json")):
            hidden = any(part.startswith(".") for part in path.parts[len(place.parts) :])
            if not (hidden or path.name in _NOT_RECORDS or path.name.startswith("shard-")):
                yield path


def read_record(path: Path) -> Record:
    return checked_record(read_json(path), path)


def checked_record(stored: Any, path: Path) -> Record:
    require_format(path, stored, FORMAT)
    record = validated(Record, stored, path)
    if not (record.on_cpu or "gpu" in stored):  # its convolutions could use TF32, so it is other arithmetic
        return record.model_copy(update={"hardware": f"{record.hardware}, with torch's default shortcuts"})
    return record


def read_records(places: list[Path]) -> list[Record]:
    records, damaged = [], []
    for path in _files(places):
        try:
            records.append(read_record(path))
        except InputError as error:
            damaged.append(str(error))
    if damaged:
        raise InputError("\n  ".join([f"{len(damaged)} record(s) cannot be read, so no table was written:", *damaged]))
    if not records:
        raise InputError(f"{', '.join(map(str, places))}: no records here. `nanbench train` writes them.")
    return records
