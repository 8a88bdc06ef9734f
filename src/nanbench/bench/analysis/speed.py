"""speed.json: a recipe's precisions and variants, each timed in turns with one baseline."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from nanbench.bench.records import Part, Stored, file_name, rounded, slug_of
from nanbench.files import write_json

FORMAT = 1
SPEED_FILE = "speed.json"
IDLE_CORES = 0.25  # of other work, beside which a speed is still fit to cite


class Ratio(NamedTuple):
    """This is a ratio with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:.2f} ({:.2f}–{:.2f})".format(*self)


def median_interval(values: Sequence[float]) -> Ratio:
    """Returns the sign test's 95% interval, which assumes nothing of the noise. Under six values it is their range."""
    ordered = sorted(values)
    count = len(values)
    tails = (sum(math.comb(count, below) for below in range(left_out + 1)) / 2**count for left_out in range(count))
    left_out = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return Ratio(median(ordered), ordered[left_out], ordered[-1 - left_out])


class Timing(Part):
    """This is the speed of one variant in one precision, beside the baseline's."""

    variant: str
    precision: str
    emulated: bool
    finite: bool  # an update that is skipped does less work, so its speed says nothing
    audio_seconds_per_second: PositiveFloat
    peak_memory_mb: float
    ratios: list[PositiveFloat] = Field(min_length=1)  # its speed over the baseline's, in each block
    other_busy_cores: float | None
    native: bool | None = None  # whether the device has this precision's arithmetic; None in an earlier file

    @property
    def ratio(self) -> Ratio:
        return median_interval(self.ratios)

    @property
    def is_alone(self) -> bool:
        return (self.other_busy_cores or 0) <= IDLE_CORES


class Speed(Stored):
    """The first timing is the baseline against a copy of itself, which shows the noise."""

    format: int = FORMAT
    recipe: str
    size: str
    overrides: dict[str, Any]
    corpus: str | None  # None for made-up batches
    stage: str
    batch_seconds: float
    hardware: str
    gpu: dict[str, Any] | None
    timings: list[Timing]
    versions: dict[str, str]
    commit: str | None

    def write(self, path: Path) -> None:
        write_json(path, rounded(self.model_dump(mode="json")) | {"overrides": self.overrides})

    @property
    def published_path(self) -> Path:
        return Path(slug_of(self.hardware), speed_name(self.recipe, self.size, self.timings[0].precision), SPEED_FILE)

    def is_native(self, timing: Timing) -> bool:
        """Without that arithmetic a device only converts, so moving work to fp32 would look like a gain."""
        if timing.native is None:
            return timing.precision == "fp32" or self.gpu is not None
        return timing.native

    def is_citable(self, timing: Timing) -> bool:
        return timing.finite and timing.is_alone and not timing.emulated and self.is_native(timing)

    def lines(self) -> Iterator[list[str]]:
        for timing in self.timings:
            marks = "†" if timing.emulated else ""
            if not timing.is_alone:
                marks += "‡"
            figures = [pace_text(timing.audio_seconds_per_second) + marks, str(timing.ratio)]
            variant = timing.variant + (" (the baseline, against itself)" if timing is self.timings[0] else "")
            speed = figures if timing.finite else ["not finite", ""]
            batch = f"{self.batch_seconds:.0f} s, {self.stage}"
            memory = f"{timing.peak_memory_mb:,.0f}"
            yield [self.recipe, batch, variant, timing.precision, *speed, memory]

    def rows(self) -> Iterator[dict[str, Any]]:
        about = self.model_dump(include={"hardware", "size", "corpus", "recipe", "stage", "batch_seconds"})
        for timing in self.timings:
            ratio = dict(zip(("ratio", "low", "high"), timing.ratio, strict=True))
            yield about | timing.model_dump(exclude={"ratios"}) | ratio | {"blocks": len(timing.ratios)}


def speed_name(recipe: str, size: str, baseline: str) -> str:
    """`baseline` is the first precision. Remedies are timed against a half one, and have a file of their own."""
    if baseline == "fp32":
        return file_name(f"{recipe}-{size}")
    return file_name(f"{recipe}-{size}-{baseline}")


def speed_tables(speeds: Sequence[Speed]) -> Iterator[tuple[str, list[list[str]]]]:
    """Gives a caption and its lines. Speeds of different machines never share a table."""
    header = ["recipe", "batch", "variant", "precision", "speech, s/s", "over the baseline", "peak MB"]
    groups: dict[str, list[Speed]] = {}
    for speed in speeds:
        changed = "".join(f", {key}={value}" for key, value in speed.overrides.items())
        caption = (
            f"Timed in turns by nanbench speed, with each ratio's 95% interval. Size: {speed.size}{changed}. "
            f"Batches: {speed.corpus or 'made up'}, seed 0. Hardware: {speed.hardware}."
        )
        groups.setdefault(caption, []).append(speed)
    for caption, some in sorted(groups.items()):
        yield caption, [header, *(line for speed in some for line in speed.lines())]


def pace_text(speech_per_second: float) -> str:
    """Keeps two digits or more, so that a slow machine does not read 0."""
    return f"{speech_per_second:.0f}" if speech_per_second >= 9.95 else f"{speech_per_second:#.2g}"
