"""Everything that is published, read once, with the few ways in which the pages look it up."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.benchmark import Benchmark
from nanbench.bench.report.families import Study, studies
from nanbench.bench.report.gpu_checks import CHECKS_FILE, GpuChecks
from nanbench.bench.report.grouping import Section, grouped, sections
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


def _fullest(parts: list[Section]) -> list[Section]:
    """Of one recipe. Runs that two protocols give alike stand in a section of each, and must not be shown twice."""

    def place(part: Section) -> tuple[str, str, str]:
        first = part.records[0]
        return "" if first.on_cpu else first.hardware, first.size, first.data.fingerprint

    return [max(some, key=lambda part: (len(part.records), part.protocol)) for some in grouped(parts, place).values()]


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
        """Each of one recipe, the CPUs' first. A newer protocol takes over once it has as many runs as the older."""
        by_recipe = grouped((run for run in self.records if run.corpus == "grid"), lambda run: run.recipe)
        parts = [part for _, runs in sorted(by_recipe.items()) for part in _fullest(sections(runs))]
        return sorted(parts, key=lambda part: not part.records[0].on_cpu)

    @cached_property
    def from_scratch(self) -> dict[str, Verdict]:
        """By recipe, from its fullest CPU section."""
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
