"""gpu-checks.json: where a card agrees with the CPU's emulation, and where not."""

from pathlib import Path

from nanbench.bench.records import Part, Stored, slug_of

FORMAT = 1
CHECKS_FILE = "gpu-checks.json"


class Check(Part):
    """This is one thing that a card did, beside what was expected of it."""

    name: str
    found: str
    expected: str

    @property
    def holds(self) -> bool:
        return self.found == self.expected

    def __str__(self) -> str:
        if self.holds:
            return f"ok      {self.name}: {self.found}"
        return f"FAILED  {self.name}: {self.found}, not {self.expected}"


class GpuChecks(Stored):
    """These are all the checks of one card."""

    format: int = FORMAT
    hardware: str
    versions: dict[str, str]
    checks: list[Check]

    @property
    def published_path(self) -> Path:
        return Path(slug_of(self.hardware), CHECKS_FILE)

    def __str__(self) -> str:
        failed = [check for check in self.checks if not check.holds]
        count = f"{len(self.checks) - len(failed)} of {len(self.checks)} checks of the emulation hold"
        return " ".join([f"On {self.hardware}, {count}.", *(f"{check}." for check in failed)])
