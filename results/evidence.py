"""Everything that is published, read once, with the few ways in which the pages look it up."""

from dataclasses import dataclass
from pathlib import Path

from nanbench.bench.analysis.grouping import Row, Section
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.records import Record
from nanbench.bench.report.benchmark import Benchmark
from nanbench.bench.report.chapters import Report
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.pretrained import Pretrained

FINETUNING = "w2v2_finetune"


def _is_of_real_size_suite(run: Record) -> bool:
    return bool(run.config.get("drift")) or (run.recipe, run.corpus) == (FINETUNING, "grid")


@dataclass(frozen=True)
class Evidence:
    main: Report
    finetuning: Report  # on GRID, with more remedies than the main experiment has
    drift: list[Record]
    checks: list[GpuChecks]
    benchmarks: list[Benchmark]
    atlas: dict[str, Pretrained]  # every arm, on a few utterances
    whole: dict[str, Pretrained]  # a few arms, on the whole test split

    @classmethod
    def read(cls, folder: Path) -> "Evidence":
        atlas, whole = (
            {path.stem: Pretrained.read(path) for path in sorted(folder.glob(f"{name}/*.json"))}
            for name in ("atlas", "pretrained")
        )
        checks = list(map(GpuChecks.read, sorted(folder.glob(f"checks/*/{CHECKS_FILE}"))))
        benchmarks = list(map(Benchmark.read, sorted(folder.glob("benchmarks/*.json"))))
        found = Measured.read([path for name in ("records", "speed", "memory") if (path := folder / name).exists()])
        found = found.as_own()
        teachers = {run.teacher.key for run in found.records if run.teacher}
        main = [run for run in found.records if not (_is_of_real_size_suite(run) or run.key in teachers)]
        others = list(filter(_is_of_real_size_suite, found.records))
        return cls(
            Report.of(Measured(main, found.speeds, found.memories)),
            Report.of(Measured([run for run in others if run.recipe == FINETUNING], [], [])),
            [run for run in others if run.recipe != FINETUNING],
            checks,
            benchmarks,
            atlas,
            whole,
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
