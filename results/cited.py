"""The three tables that people cite, each with one row for each recipe."""

from statistics import median
from typing import NamedTuple

from evidence import FINETUNING, INCIDENCE_ARMS, Evidence

from nanbench.bench.config.protocol import PRECISIONS, PROTOCOL
from nanbench.bench.records import Record
from nanbench.bench.report.formats import latex_table, markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import grouped, machines
from nanbench.bench.report.speed import speed_tables
from nanbench.bench.report.tables import timed_alone
from nanbench.bench.report.verdicts import incidence_text, wer_text
from nanbench.bench.report.words import recipe_title

SUITE = "snakemake --cores all --config suite=reference corpora=DIR"
_TIMED_UPDATES = 20  # as in the cells that the suite runs alone
_NO_GPU = (
    "**No GPU's speed was measured**, and a CPU's says nothing about one. "
    "`nanbench measure-gpu --data DIR --out DIR` would fill this table.\n"
)
_DATED = "* Of protocol 1, whose half-precision sums were not quite CUDA's."


class Cited(NamedTuple):
    lines: list[list[str]]
    caption: str
    command: str = SUITE

    @property
    def markdown(self) -> str:
        return markdown_blocks(markdown_table(self.lines), f"{markdown_text(self.caption)} Made by `{self.command}`.\n")

    @property
    def latex(self) -> str:
        return latex_table(self.caption, self.lines)


def _mark(runs: list[Record]) -> str:
    return "" if all(run.holds_under(PROTOCOL) for run in runs) else "*"


def _source(runs: list[Record]) -> str:
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    sizes = ", ".join(sorted({run.size for run in runs}))
    emulated = " Half precision is emulated." * any(run.emulated for run in runs)
    return f"GRID; size {sizes}; seeds {seeds}; {machines(runs)}.{emulated}" + f" {_DATED}" * bool(_mark(runs))


def incidence(evidence: Evidence) -> Cited:
    lines, used = [["recipe", "updates", *PRECISIONS, "fp16, fixed"]], []
    for recipe, verdict in evidence.from_scratch.items():
        assert verdict.nominal
        cells = [verdict.nominal.runs(*arm) for arm in INCIDENCE_ARMS]
        texts = [incidence_text(runs) + _mark(runs) if runs else "" for runs in cells]
        lines.append([recipe_title(recipe), str(verdict.nominal.setting[0]), *texts])
        used += [run for runs in cells for run in runs]
    legend = "Runs that diverged at the nominal rate, with the 95% Wilson interval in percent."
    return Cited(lines, f"{legend} Runs so short show early failures only. {_source(used)}")


def wer(evidence: Evidence) -> Cited:
    lines, used = [["recipe, fixed", *PRECISIONS]], []
    for recipe, verdict in evidence.from_scratch.items():
        cells = [verdict.full_runs("fixed", precision) for precision in PRECISIONS]
        if recipe == FINETUNING:  # in fp32 the fix changes nothing, so it was not run
            cells[0] = cells[0] or verdict.full_runs("reported", "fp32")
        texts = [f"{wer_text(runs)}, n={len(runs)}{_mark(runs)}" if runs else "" for runs in cells]
        lines.append([recipe_title(recipe), *texts])
        used += [run for runs in cells for run in runs]
    legend = (
        "Percent, on the test split at the full budget: the mean of n seeds, and the span of their 95% bootstrap "
        "intervals. Voicebox's is that of a recogniser listening to its samples."
    )
    return Cited(lines, f"{legend} {_source(used)}")


def of_gpus(evidence: Evidence) -> str:
    """What stands above the throughput tables."""
    is_timed = any(speed.gpu is not None for speed in evidence.speeds)
    return markdown_blocks("" if is_timed else _NO_GPU, *(f"{markdown_text(str(each))}\n" for each in evidence.checks))


def throughput(evidence: Evidence) -> list[Cited]:
    """A GPU's, and then what each CPU does in fp32. An emulated speed is of no use to anyone."""
    on_gpus = speed_tables([speed for speed in evidence.speeds if speed.gpu is not None])
    tables = [Cited(lines, caption, "nanbench measure-gpu") for caption, lines in on_gpus]
    timed = [
        run
        for run in timed_alone(evidence.records)
        if run.on_cpu and (run.variant, run.precision, run.budget) == ("fixed", "fp32", _TIMED_UPDATES)
    ]
    for runs in grouped(timed, lambda run: run.hardware).values():
        lines = [["recipe, fixed, in fp32", "speech, s/s"]]
        for recipe, some in sorted(grouped(runs, lambda run: run.recipe).items()):
            speeds = [run.audio_seconds_per_second or 0 for run in some]
            text = f"{median(speeds):.0f} ({min(speeds):.0f}–{max(speeds):.0f}), n={len(speeds)}"
            lines.append([recipe_title(recipe), text])
        legend = "Seconds of speech trained on per second, on an idle CPU: the median of n runs, and their range."
        tables.append(Cited(lines, f"{legend} {_source(runs)}"))
    return tables
