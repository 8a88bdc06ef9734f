"""memory.json: what one update of a recipe takes on a GPU, counted on fake CUDA tensors."""

from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from nanbench.bench.records import Part, Stored, file_name

FORMAT = 1
MEMORY_FILE = "memory.json"


class Footprint(Part):
    """This is the peak memory of one variant in one precision."""

    variant: str
    precision: str
    peak_memory_gb: PositiveFloat  # of 10^9 bytes, in the stage that needs most


class MethodCheck(Part):
    """This is the same count on fake CPU tensors, beside a real update."""

    size: str
    counted_mb: PositiveFloat
    measured_mb: PositiveFloat

    @property
    def ratio(self) -> float:
        return self.counted_mb / self.measured_mb


class Memory(Stored):
    """This is a recipe's memory.json."""

    format: int = FORMAT
    recipe: str
    size: str
    overrides: dict[str, Any]
    footprints: list[Footprint]
    check: MethodCheck
    versions: dict[str, str]
    commit: str | None

    @property
    def published_path(self) -> Path:
        return Path(file_name(f"{self.recipe}-{self.size}"), MEMORY_FILE)

    def gigabytes(self, variant: str, precision: str) -> float | None:
        found = (each for each in self.footprints if (each.variant, each.precision) == (variant, precision))
        return next((each.peak_memory_gb for each in found), None)
