"""The record: the one small JSON file in which a run ends."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_serializer, field_validator

from nanbench.bench.config.learning import Span
from nanbench.bench.config.protocol import PROTOCOL, earliest_protocol, stops_at_first_fault
from nanbench.bench.config.settings import validated
from nanbench.bench.privacy import public
from nanbench.files import read_json, require_format, write_json
from nanbench.findings.diagnosis import Diagnosis

FORMAT = 1
RECORD_FILE = "record.json"
_EXACT = ("stress", "data", "overrides", "config")  # what repeats a run is never rounded


class Part(BaseModel):
    """This is a frozen piece of a stored file, in which every number is finite."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, arbitrary_types_allowed=True)


class Stored(Part):
    """This is a whole file. Each kind gives `format` its own version as the default."""

    format: int
    is_quoted: bool = Field(default=False, exclude=True)  # a report took it from the published results; never stored

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path)
        require_format(path, stored, cls.model_fields["format"].default)
        return validated(cls, stored, path)

    def write(self, path: Path) -> None:
        write_json(path, public(self.model_dump(mode="json")))


class Score(Part):
    """These are the errors on one split, under one condition and one way of reading."""

    split: str
    subset: str | None
    condition: str
    reading: str  # how the model was read, such as greedy or joint
    unit: Literal["word", "character"] = "word"  # what `wer` and `tally` count
    wer: float | None = None
    tally: list[tuple[NonNegativeInt, NonNegativeInt, PositiveInt]]


class HeldOut(Part):
    """This is a held-out loss, beside that of a trivial guess."""

    loss: float | None
    baseline: str
    baseline_loss: float
    pretraining: bool = False  # whether the loss is that stage's


class Parent(Part):
    """This is the run that a fork went on from, and the update at which it did."""

    key: str
    update: NonNegativeInt


class SplitSize(Part):
    """This says how much speech a split has, and how many of its clips were unusable."""

    utterances: int
    seconds: float
    lost: int


class Splits(Part):
    """These are the sizes of a corpus's splits."""

    train: SplitSize
    validation: SplitSize | None = None
    test: SplitSize


class Data(Part):
    """This says which data a run read."""

    fingerprint: str
    transcripts: str | None = None  # the part of the fingerprint that another encoding leaves as it is
    sound: str | None = None  # the fingerprint without the video, of a run that read none
    synthetic: bool
    splits: Splits

    @property
    def identity(self) -> str:
        """It is equal for runs that read the same samples, whether or not their corpus was prepared with video."""
        return self.sound or self.fingerprint


class Teacher(Part):
    """This is the run whose model made the labels."""

    recipe: str
    variant: str
    key: str
    updates: int
    wer: float | None
    training_seconds: float | None


class Told(Part):
    """This is a finding of the watch."""

    step: int
    kind: str
    module: str | None
    was_mended: bool


class WeightUse(Part):
    """This says what became of the weights that the optimizer stepped."""

    unchanged_share: float  # of those that ended with the value that they began with
    bytes_each: float  # with its gradient, any master copy, and the optimizer's state


class Record(Stored):
    """This says what was trained, how it ended, and what it takes to train it again."""

    format: int = FORMAT
    protocol: int
    recipe: str
    variant: str
    stands_for: list[str] = []  # other variants that are this same computation
    precision: Literal["fp32", "bf16", "fp16", "bf16-true"]
    size: str
    stress: float
    seed: int
    key: str
    settings_key: str
    code: str | None = None  # a digest of the user's own Python and initial weights
    corpus: str
    budget: int
    full_budget: int
    parameters: int | None = None

    outcome: Literal["finished", "diverged", "stalled"]
    reason: str | None
    learned: bool | None = None  # by its last finite held-out check; None in a record from before such checks
    parent: Parent | None = None
    wer: float | None = None
    held_out: HeldOut | None = None
    held_out_curve: list[tuple[int, float | None]] = []  # by update; None where it was not finite
    scores: list[Score]
    diagnosis: Diagnosis | None = None
    findings: list[Told] = []  # of a run under the watch

    updates: int
    nonfinite_losses: int = 0
    skipped_updates: int = 0
    first_nonfinite_update: int | None = None
    rollbacks: int = 0
    final_loss: float | None = None
    peaks: dict[str, float]
    training_seconds: float | None = None
    audio_seconds_per_second: float | None
    curves: dict[str, list[int | float | None]]
    weight_use: WeightUse | None = None  # of a run in bf16-true

    other_busy_cores: float | None
    peak_memory_mb: float
    emulated: bool
    hardware: str
    processes: int = 1
    gpu: dict[str, Any] | None = None

    teacher: Teacher | None = None
    data: Data
    overrides: dict[str, Any]
    config: dict[str, Any] = {}
    versions: dict[str, str] = {}
    commit: str | None = None

    # A report sets this. It is never stored.
    nominal_wer: float = Field(default=0, exclude=True)  # of its system in fp32, by which a collapse is judged

    @field_validator("diagnosis", mode="plain")
    @classmethod
    def _read_diagnosis(cls, value: Any) -> Diagnosis | None:
        if value is None or isinstance(value, Diagnosis):
            return value
        blank = {"ok": False, "precision": "", "explanation": ""}
        return Diagnosis.from_dict(blank | value if isinstance(value, dict) else value, "the record")

    @field_serializer("diagnosis")
    def _write_diagnosis(self, value: Diagnosis | None) -> dict[str, Any] | None:
        return value.to_dict() if value else None

    def write(self, path: Path) -> None:
        values = public(self.model_dump(mode="json"))
        write_json(path, {name: value if name in _EXACT else rounded(value) for name, value in values.items()})

    @property
    def ended_in_nan(self) -> bool:
        """The stored word is older than the watch's "diverged", which is a finite loss that ran away."""
        return self.outcome == "diverged"

    @property
    def on_cpu(self) -> bool:
        return self.hardware.endswith((" thread", " threads"))

    @property
    def counts_characters(self) -> bool:
        return any(score.unit == "character" for score in self.scores)

    @property
    def is_short(self) -> bool:
        return self.budget < self.full_budget

    @property
    def span(self) -> Span | None:
        check = self.held_out
        if not check:
            return None
        return Span.of(self.recipe, check.baseline_loss, pretraining=check.pretraining)

    @property
    def has_learned(self) -> bool:
        if self.learned is None:
            return bool(self.held_out and self.span and self.span.is_learned(self.held_out.loss))
        return self.learned

    @property
    def is_ramp(self) -> bool:
        """Earlier releases could raise the rate steadily to the stress."""
        return bool(self.config.get("ramp"))

    @property
    def is_nominal(self) -> bool:
        return self.stress == 1 and self.budget == self.full_budget

    @property
    def is_sweep(self) -> bool:
        return bool(self.config.get("sweep"))

    @property
    def is_only_pretrained(self) -> bool:
        """Says whether the run was told to stop before its fine-tuning."""
        stage = self.config.get("pretraining")
        last_update = self.config.get("stop_at") or self.budget
        return stage is not None and last_update < round(stage["share"] * self.budget)

    @property
    def peak_rate(self) -> float:
        optimiser = self.config["optimiser"]
        return optimiser["learning_rate"] * optimiser["rate_factor"] * self.stress

    @property
    def slope(self) -> float | None:
        """This is the rise of the rate in each update, if it rises to the end, as in the scaling experiment."""
        if self.config.get("schedule", {}).get("warmup") != 1:
            return None
        return rounded(self.peak_rate / self.budget)

    def repeats(self, other: "Record") -> bool:
        """Says whether the two runs agree to every digit."""
        return all(getattr(self, name) == getattr(other, name) for name in ("outcome", "updates", "curves", "scores"))

    def holds_under(self, protocol: int) -> bool:
        """Says whether that protocol gives this very run, so that the two may share a table."""
        earliest = earliest_protocol(self.precision, self.config)
        if self._ends_otherwise_since_protocol_3:
            return protocol == self.protocol
        return protocol == self.protocol or all(earliest <= each <= PROTOCOL for each in (protocol, self.protocol))

    @property
    def _ends_otherwise_since_protocol_3(self) -> bool:
        """Before then a buffer could end a run, and fairseq's systems skipped bad updates in every precision."""
        was_stopped_early = (self.reason or "").startswith("the buffer ")
        went_on = self.skipped_updates > 0 and stops_at_first_fault(self.precision, self.config.get("system"))
        return self.protocol < 3 and (was_stopped_early or went_on)

    @property
    def readings(self) -> dict[str, Score]:
        """These are the scores on the whole clean test split, the system's own way of reading first."""
        wanted = ("test", None, "clean")
        return {score.reading: score for score in self.scores if (score.split, score.subset, score.condition) == wanted}

    @property
    def published_path(self) -> Path:
        """It lies under results/records/: HARDWARE/CORPUS/RECIPE/RUN-KEY.json."""
        spec = f"{self.variant}-{self.precision}-x{self.stress:g}-seed{self.seed}-{self.key}.json"
        return Path(slug_of(self.hardware), *map(file_name, (self.corpus, self.recipe, spec)))


def slug_of(text: str) -> str:
    return "-".join(re.findall(r"[a-z\d]+", text.lower().replace("×", "x")))


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", text)


def published_records(folder: Path, hardware: str = "*") -> dict[tuple[str, str], list[Path]]:
    """Returns their paths by corpus and key, which are read from the paths."""
    found = defaultdict(list)
    for path in sorted(folder.glob(f"{hardware}/*/*/*.json")):
        found[path.parents[1].name, path.stem.rpartition("-")[2]].append(path)
    return dict(found)


def rounded(value: Any) -> Any:
    """Strict JSON has no NaN, so it becomes null. Nine digits give an fp32 value back exactly."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.9g}") if math.isfinite(value) else None
    return value
