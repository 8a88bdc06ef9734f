"""Everything that is published, read once, with the few ways in which the pages look it up."""

from dataclasses import dataclass
from pathlib import Path

from nanbench.bench.analysis.grouping import Row, Section, grouped
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.records import Record
from nanbench.bench.report.benchmark import Benchmark
from nanbench.bench.report.chapters import Report
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.pretrained import Pretrained

FINETUNING = "w2v2_finetune"


def _experiment_of(run: Record) -> str:
    if run.slope:
        return "scaling"
    if run.config.get("drift"):
        return "drift"
    if (run.recipe, run.corpus) == (FINETUNING, "grid") and run.precision != BF16_TRUE:
        return "finetuning"
    return "main"


def _checkpoints(folder: Path) -> dict[str, Pretrained]:
    return {path.stem: Pretrained.read(path) for path in sorted(folder.glob("*.json"))}


@dataclass(frozen=True)
class Evidence:
    """It sorts the published files by their experiment."""

    main: Report
    finetuning: Report  # on GRID, with more remedies than the main experiment has
    drift: list[Record]
    scaling: list[Record]
    checks: list[GpuChecks]
    benchmarks: list[Benchmark]
    atlas: dict[str, Pretrained]  # every arm, on a few utterances
    whole: dict[str, Pretrained]  # a few arms, on many utterances

    @classmethod
    def read(cls, folder: Path) -> "Evidence":
        places = [folder / name for name in ("records", "speed", "memory")]
        found = Measured.read(list(filter(Path.exists, places))).as_own()
        teachers = {run.teacher.key for run in found.records if run.teacher}
        runs = grouped((run for run in found.records if run.key not in teachers), _experiment_of)
        return cls(
            main=Report.of(Measured(runs["main"], found.speeds, found.memories)),
            finetuning=Report.of(Measured(runs["finetuning"], [], [])),
            drift=runs["drift"],
            scaling=runs.get("scaling", []),
            checks=list(map(GpuChecks.read, sorted(folder.glob(f"checks/*/{CHECKS_FILE}")))),
            benchmarks=list(map(Benchmark.read, sorted(folder.glob("benchmarks/*.json")))),
            atlas=_checkpoints(folder / "atlas"),
            whole=_checkpoints(folder / "pretrained"),
        )

    @property
    def emulated(self) -> Section:
        """The runs on CPUs, of which the pages' sentences speak."""
        return next(part for part in self.main.sections if part.arithmetic == "CPU")

    def rows(self, recipe: str) -> list[Row]:
        return [row for row in self.emulated.rows if row.workload.recipe == recipe]

    def runs(self, recipe: str, workload: str, variant: str, precision: str) -> list[Record]:
        rows = (row for row in self.rows(recipe) if row.workload.name == workload)
        return next((runs for row in rows if (runs := row.at(variant, precision))), [])
