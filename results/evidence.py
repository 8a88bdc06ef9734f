"""Everything that is published, read once, with the few ways in which the pages look it up."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.benchmark import Benchmark
from nanbench.bench.report.families import Study, studies
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.grouping import Section, sections
from nanbench.bench.report.pretrained import Pretrained
from nanbench.bench.report.reading import read_records, read_speeds
from nanbench.bench.report.speed import Speed
from nanbench.bench.report.verdicts import Verdict, verdicts
from nanbench.errors import InputError

FINETUNING = "w2v2_finetune"
INCIDENCE_ARMS = [*(("reported", precision) for precision in PRECISIONS), ("fixed", "fp16")]


def claim(holds: object, words: str) -> None:
    """A sentence that is written by hand stands only while the records bear it out."""
    if not holds:
        raise InputError(f'The records no longer show that "{words}". Rewrite that sentence, and its check.')


def _fullness(verdict: Verdict) -> tuple[int, int]:
    """Of its rows in the cited tables: the WERs, and then the runs that the incidence counts."""
    assert verdict.nominal
    wers = sum(bool(verdict.full_runs("fixed", precision)) for precision in PRECISIONS)
    return wers, sum(len(verdict.nominal.runs(*arm)) for arm in INCIDENCE_ARMS)


@dataclass(frozen=True)
class Evidence:
    everything: list[Record]
    speeds: list[Speed]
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
        records, speeds = read_records([folder / "records"]), read_speeds([folder / "speed"])
        return cls(records, speeds, checks, benchmarks, atlas, whole)

    @cached_property
    def drift(self) -> list[Record]:
        return [run for run in self.everything if run.config.get("drift")]

    @cached_property
    def records(self) -> list[Record]:
        return [run for run in self.everything if not run.config.get("drift")]

    @cached_property
    def on_grid(self) -> list[Section]:
        """The CPUs' first. Fine-tuning is of another model under the same size's name, so it stands apart."""
        runs = [run for run in self.records if run.corpus == "grid"]
        groups = [[run for run in runs if (run.recipe == FINETUNING) == apart] for apart in (False, True)]
        return sorted((part for some in groups for part in sections(some)), key=lambda part: not part.records[0].on_cpu)

    @cached_property
    def from_scratch(self) -> dict[str, Verdict]:
        """By recipe, from its fullest CPU section. So a newer protocol takes over once all its cells are published."""
        found = [each for part in self.on_grid if part.records[0].on_cpu for each in verdicts(part) if each.nominal]
        return dict(sorted({verdict.recipe: verdict for verdict in sorted(found, key=_fullness)}.items()))

    @cached_property
    def ramps(self) -> dict[str, Study]:
        """By recipe, as reported in fp16, on a CPU."""
        found = [study for part in self.on_grid if part.records[0].on_cpu for study in studies(part)]
        found.sort(key=lambda study: (len(study.counted), sum(run.has_learned for run in study.failures)))
        return {
            study.first.recipe: study
            for study in found
            if (study.first.variant, study.first.precision) == ("reported", "fp16")
        }
