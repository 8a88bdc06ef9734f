"""The published results that may stand in for a suite's jobs."""

from functools import cached_property
from itertools import chain
from pathlib import Path

from nanbench.bench.analysis.memory import MEMORY_FILE
from nanbench.bench.analysis.speed import SPEED_FILE
from nanbench.bench.config.forking import fork_at
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.home import RESULTS
from nanbench.bench.records import Record, published_records
from nanbench.errors import require_known


class Quotes:
    """Each method gives the published files that answer a job, or nothing if the job must run."""

    def __init__(self, wanted: str, *, reuses_runs: bool) -> None:
        self._hardware: str | None = None  # a pattern
        if wanted.lower() not in ("none", "false"):
            known = [path.name for path in RESULTS.glob("records/*")]
            require_known("hardware", wanted, ["any", "none", *known], "published")
            self._hardware = "*" if wanted == "any" else wanted
        self._reuses_runs = reuses_runs and self._hardware is not None

    @cached_property
    def _records(self) -> dict[tuple[str, str], list[Path]]:
        if self._reuses_runs:
            return published_records(RESULTS / "records", self._hardware or "")
        return {}

    def family(self, corpus: str, spec: RunSpec, forks: list[RunSpec]) -> list[str]:
        """Its forks must be there too: no checkpoint is published, so they need the parent run here."""
        paths = list(self._records.get((corpus, spec.key), []))
        if spec.code:
            paths = [path for path in paths if Record.read(path).code == spec.code]
        for parent in map(Record.read, list(paths)) if forks else ():
            found = [self._records.get((corpus, fork_at(fork, parent).key), []) for fork in forks]
            if not all(found):
                return []
            paths += chain(*found)
        return list(map(str, paths))

    def speeds(self, name: str) -> list[str]:
        paths = RESULTS.glob(f"speed/{self._hardware}/{name}/{SPEED_FILE}") if self._reuses_runs else ()
        return sorted(map(str, paths))

    def memory(self, name: str) -> list[str]:
        """A count holds on any machine, so every suite takes the published one."""
        path = RESULTS / "memory" / name / MEMORY_FILE
        return [str(path)] if self._hardware and path.exists() else []
