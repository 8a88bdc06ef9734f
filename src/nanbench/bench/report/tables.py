"""What each table says of a row's runs in one precision."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.grouping import grouped
from nanbench.bench.report.margins import bits_left
from nanbench.bench.report.speed import IDLE_CORES
from nanbench.bench.report.statistics import wer_over_seeds, wilson_interval
from nanbench.bench.scoring.wer import WordErrors


@dataclass(frozen=True)
class Entry:
    """`text` is for a reader and `values` for the CSV. Entries with other `labels` go on other lines."""

    text: str
    values: dict[str, Any]
    labels: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    legend: str
    entries: Callable[[list[Record]], Iterator[Entry]]
    by_precision: bool = True  # a column for each precision; otherwise a line
    citable: Callable[[list[Record]], bool] = lambda _: True  # of a row; a recipe that has such rows shows no others
    on_first_page: bool = True
    by_machine: bool = False  # no two kinds of CPU share it


def _incidence(runs: list[Record]) -> Iterator[Entry]:
    outcomes = Counter(run.outcome for run in runs)
    low, high = wilson_interval(outcomes["diverged"], len(runs))
    stalled = f", {outcomes['stalled']} stalled" if outcomes["stalled"] else ""
    counts = {"runs": len(runs), **{name: outcomes[name] for name in ("diverged", "stalled", "finished")}}
    yield Entry(
        f"{outcomes['diverged']}/{len(runs)} ({low:.0f}–{high:.0f}%){stalled}", counts | {"low": low, "high": high}
    )


def timed_alone(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.audio_seconds_per_second and (run.other_busy_cores or 0) <= IDLE_CORES]


def _mostly_alone(runs: list[Record]) -> bool:
    """One run among many may have had the machine to itself by chance."""
    return 2 * len(timed_alone(runs)) > sum(bool(run.audio_seconds_per_second) for run in runs)


def _throughput(runs: list[Record]) -> Iterator[Entry]:
    timed = [run for run in runs if run.audio_seconds_per_second]
    if not timed:
        yield Entry("not timed", {"runs": 0})
        return
    alone = timed_alone(runs)
    used = alone or timed
    speeds = [run.audio_seconds_per_second or 0 for run in used]
    speed, spread = median(speeds), f"{min(speeds):.0f}–{max(speeds):.0f}, n={len(used)}; " if len(used) > 1 else ""
    memory = max(run.peak_memory_mb for run in used)
    marks = ("†" if used[0].emulated else "") + ("" if alone else "‡")
    values = {"runs": len(used), "audio_seconds_per_second": speed, "peak_memory_mb": memory}
    yield Entry(
        f"{speed:.0f}{marks} ({spread}{memory:.0f} MB)",
        values | {"emulated": used[0].emulated, "timed_alone": bool(alone)},
    )


def _wer(runs: list[Record]) -> Iterator[Entry]:
    tests = [(run, score) for run in runs for score in run.scores if score.split == "test"]
    if not tests:
        yield Entry("diverged" if all(run.outcome == "diverged" for run in runs) else "no WER", {"runs": 0})
    test = runs[0].data.splits.test
    for (subset, condition, reading), scored in grouped(
        tests, lambda at: (at[1].subset, at[1].condition, at[1].reading)
    ).items():
        errors = [WordErrors.from_tally(score.tally) for _, score in scored]
        if not errors[0].words:
            continue
        wer, low, high = wer_over_seeds(errors)
        count = f", n={len(errors)}"
        labels = {
            "test": f"{subset}, {condition}" if subset else condition,
            "reading": reading,
            "scored": f"{errors[0].utterances} of {test.utterances + test.lost}",
        }
        values = {"runs": len(errors), "wer": wer, "low": low, "high": high, "words": errors[0].words}
        yield Entry(f"{wer:.1f} ({low:.1f}–{high:.1f}){count}", values, labels)


def _margins(runs: list[Record]) -> Iterator[Entry]:
    for name in sorted({name for run in runs for name in run.peaks}):
        if (peak := max(run.peaks.get(name, 0) for run in runs)) > 0:
            text = f"{peak:.3g}" + (f" ({bits_left(peak):.1f} bits)" if name.endswith(("score", "activation")) else "")
            yield Entry(text, {"largest": peak}, {"value": name.replace("_", " ")})


def _causes(runs: list[Record]) -> Iterator[Entry]:
    causes = Counter(
        (
            cause.phase,
            cause.module,
            cause.op,
            cause.fails_in_fp32,
            next(iter(cause.remedies), "none; the code must change"),
        )
        for run in runs
        if (cause := run.diagnosis) and cause.phase
    )
    for (phase, module, op, fails, remedy), count in causes.items():
        in_fp32 = {True: "fails", False: "holds", None: "unknown"}[fails]
        labels = {
            "runs": count,
            "phase": phase,
            "module": module or "(top level)",
            "op": op or "",
            "same step in fp32": in_fp32,
        }
        yield Entry("", {}, labels | {"smallest remedy": remedy})


TABLES = (
    Table(
        "nan_incidence",
        "NaN incidence",
        "Runs that diverged, of all runs, with the 95% Wilson interval. "
        "A stalled run stayed finite but did no better than a trivial baseline.",
        _incidence,
    ),
    Table(
        "throughput",
        "Throughput",
        "Seconds of speech trained on per second, and peak memory. Take a ratio only from `nanbench speed`, which "
        "times both sides in turns. Tables of whole runs give their median and range. "
        "† Emulated, so it says nothing about a GPU. ‡ Timed beside other work, so not fit to cite: use --cores 1. "
        "If a recipe has rows that were timed alone, its others are only in the CSV.",
        _throughput,
        citable=_mostly_alone,
        by_machine=True,
    ),
    Table(
        "wer",
        "Word error rate",
        "Percent, on the test split, with the 95% bootstrap interval over utterances. "
        "Over n seeds: the mean, and the span of their intervals. Diverged runs have no WER. "
        "If a recipe has rows at its full budget, its short ones are only in the CSV.",
        _wer,
        citable=lambda runs: not runs[0].is_short,
    ),
    Table(
        "margins",
        "Margins",
        "The largest finite value on the sampled updates, and how many doublings it lies below fp16's limit of 65,504.",
        _margins,
        on_first_page=False,
    ),
    Table(
        "causes",
        "Causes",
        "Where the non-finite value was born in each diverged run, and the smallest remedy that made that step finite.",
        _causes,
        by_precision=False,
        on_first_page=False,
    ),
)


def with_header(lines: list[dict[str, Any]]) -> list[list[str]]:
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if name not in PRECISIONS] + [name for name in PRECISIONS if name in names]
    if all(line["stress"] == 1 for line in lines):
        columns = [name for name in columns if name != "stress"]
    body = [
        [f"{value:g}" if isinstance(value := line.get(name, ""), float) else str(value) for name in columns]
        for line in lines
    ]
    return [columns, *body] if lines else []
