"""The three tables, and the differences that the seeds show. Every report and the published page use these."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from nanbench.bench.analysis.comparisons import comparisons
from nanbench.bench.analysis.grouping import SIX_ARMS, Arm, Row, Section, grouped
from nanbench.bench.analysis.memory import Memory
from nanbench.bench.analysis.outcomes import COLLAPSE_RULE, Outcome, outcomes
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.analysis.speed import pace_text
from nanbench.bench.analysis.statistics import comparable_errors, wers, wilson_interval
from nanbench.bench.analysis.throughput import Pace, Throughput, throughputs
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.records import Record
from nanbench.bench.report.captions import QUOTE_MARK, caption, marks
from nanbench.bench.report.table import Entry, Table
from nanbench.bench.report.words import NO_DIFFERENCE, difference_text, recipe_title, row_text, span_text

_ARMS = [" ".join(arm) for arm in SIX_ARMS]
_BUSY_MARK = "‡"
_NO_ARITHMETIC = "n/a"


def baseline_rows(section: Section) -> list[Row]:
    return [row for row in section.rows if any(arm in row.cells for arm in SIX_ARMS)]


def row_labels(rows: Sequence[Row]) -> tuple[list[str], Callable[[Row], list[str]]]:
    """The first columns' names, and what fills them. What all rows share is left to the caption."""
    names = [name for name in ("corpus", "size") if len({getattr(row.workload, name) for row in rows}) > 1]
    copies = grouped({(row.workload[1:3], row.workload.fingerprint) for row in rows}, lambda data: data[0])

    def labels(row: Row) -> list[str]:
        workload = row.workload
        own = "re-encoded" if workload.fingerprint == REENCODED_GRID.fingerprint else f"data {workload.fingerprint[:4]}"
        others = {data[1] for data in copies[workload[1:3]]} - {workload.fingerprint}
        copy = f", {own}" if others - {REENCODED_GRID.fingerprint} else ""
        return [recipe_title(workload.recipe), *(getattr(workload, name) for name in names), row_text(row) + copy]

    return ["system", *names, "workload"], labels


def entry(runs: Sequence[Record], text_of: Callable[[Sequence[Record]], str]) -> Entry:
    return Entry(text_of(runs) + marks(runs), runs) if runs else Entry("")


def six_columns(title: str, section: Section, text_of: Callable[[Sequence[Record]], str], legend: str) -> Table:
    rows = baseline_rows(section)
    header, labels = row_labels(rows)
    lines: list[list[Entry | str]] = [
        [*labels(row), *(entry(row.at(*arm), text_of) for arm in SIX_ARMS)] for row in rows
    ]
    return Table(title, [*header, *_ARMS], lines, caption(legend, rows, section), has_six_arms=True)


def incidence_text(runs: Sequence[Record]) -> str:
    counts = outcomes(runs)
    return f"{counts[Outcome.NAN]}/{len(runs)}" + f", {counts[Outcome.COLLAPSED]} collapsed" * (
        Outcome.COLLAPSED in counts
    )


def wer_text(runs: Sequence[Record]) -> str:
    if not (found := wers(runs)):
        return "NaN" if outcomes(runs)[Outcome.NAN] == len(runs) else "no WER"
    spread = f" ({min(found):.1f}–{max(found):.1f})" * (len(found) > 1)
    return f"{median(found):.1f}{spread}" + f", {len(found)} of {len(runs)}" * (len(found) < len(runs))


def incidence_table(section: Section) -> Table:
    cells = [runs for row in baseline_rows(section) for arm in SIX_ARMS if (runs := row.at(*arm))]
    counts = sorted({(len(runs), outcomes(runs)[Outcome.NAN]) for runs in cells})
    intervals = ", ".join("{}/{} is {:.0f}–{:.0f}%".format(k, n, *wilson_interval(k, n)) for n, k in counts)
    legend = f"Runs that ended in NaN, of all runs. {COLLAPSE_RULE} As a 95% Wilson interval, {intervals}."
    if not all(row.at(*arm) for row in baseline_rows(section) for arm in SIX_ARMS):
        legend += " A blank cell has not been run."
    return six_columns("NaN incidence", section, incidence_text, legend)


def wer_table(section: Section) -> Table:
    legend = "Percent, on the test split: the median of the runs that stayed finite, and their range."
    return six_columns("Word error rate", section, wer_text, " ".join([legend, *_partly_scored(section)]))


def _partly_scored(section: Section) -> Iterator[str]:
    runs = [run for row in baseline_rows(section) for run in row.runs]
    shares = {
        (run.recipe, errors.utterances, run.data.splits.test.utterances + run.data.splits.test.lost)
        for run in runs
        for errors in comparable_errors([run]).values()
    }
    for (recipe, listed), some in grouped(sorted(shares), lambda share: share[::2]).items():
        if scored := [count for _, count, _ in some if count < listed]:
            yield f"{recipe_title(recipe)} is scored on {span_text(scored)} of {listed} utterances."


def difference_table(section: Section) -> Table:
    rows = baseline_rows(section)
    header, labels = row_labels(rows)
    found = comparisons(rows)
    lines = [
        [*labels(row), " ".join(arm), " ".join(baseline), difference_text(difference), str(difference.pairs)]
        for row, arm, baseline, difference in found
        if difference.is_shown
    ]
    legend = (
        "The mean difference over paired seeds, in points of WER, with its 95% interval. Each fix is compared with "
        f"reported, and each half precision with fp32. Of {len(found)} comparisons, {len(found) - len(lines)} have "
        f"{NO_DIFFERENCE}, after Holm's correction."
    )
    return Table("Differences in WER", [*header, "cell", "against", "difference", "pairs"], lines, legend)


def paper_gigabytes(memories: Sequence[Memory], recipe: str, arm: Arm) -> float | None:
    own = (each for each in memories if (each.recipe, each.size, each.overrides) == (recipe, "paper", {}))
    return next((each.gigabytes(*arm) for each in own), None)


def _speed_and_memory(timed: Throughput, arm: Arm, memories: Sequence[Memory]) -> str:
    pace, gigabytes = timed.cells.get(arm), paper_gigabytes(memories, timed.recipe, arm)
    return _speed_text(pace, is_quoted=timed.is_quoted) + (f" / {gigabytes:.1f} GB" if gigabytes else "")


def _speed_text(pace: Pace | None, *, is_quoted: bool) -> str:
    if pace is None:
        return "–"
    if not pace.is_native:
        return _NO_ARITHMETIC
    notes = _BUSY_MARK * (not pace.is_alone) + QUOTE_MARK * is_quoted + " (NaN)" * (not pace.is_finite)
    return pace_text(pace.speech_per_second) + notes


def throughput_tables(measured: Measured) -> Iterator[Table]:
    """One for each machine."""
    everything = throughputs(measured.records, measured.speeds)
    for (hardware, in_turns), some in sorted(grouped(everything, lambda each: (each.hardware, each.in_turns)).items()):
        lines = [
            [
                recipe_title(timed.recipe),
                f"{timed.size}, {timed.batch_seconds:.0f} s",
                *(_speed_and_memory(timed, arm, measured.memories) for arm in SIX_ARMS),
            ]
            for timed in sorted(some, key=lambda timed: (timed.recipe == "w2v2_finetune", timed.recipe))
        ]
        corpora = ", ".join(sorted({timed.corpus or "noise" for timed in some}))
        legend = _throughput_legend("".join(text for line in lines for text in line[2:]), in_turns=in_turns)
        if any(memory.is_quoted for memory in measured.memories):
            legend += " The memory is quoted from nanbench's published results."
        yield Table(
            "Throughput",
            ["system", "size, batch", *_ARMS],
            lines,
            f"{legend} Batches: {corpora}. Hardware: {hardware}.",
            has_six_arms=True,
        )


def _throughput_legend(shown: str, *, in_turns: bool) -> str:
    sentences = [
        "Seconds of speech trained on per second, with the device's own half kernels.",
        "The cells of a row were timed in turns, with seed 0." if in_turns else "Each is the median of whole runs.",
    ]
    explained = {
        "GB": "After the slash is an estimate of one update's peak memory at the paper size, from fake CUDA tensors.",
        "–": "A dash is a cell that was not timed, or only in emulation: nanbench speed times it.",
        _BUSY_MARK: f"{_BUSY_MARK} Timed beside other work, so not fit to cite.",
        QUOTE_MARK: f"{QUOTE_MARK} Quoted from nanbench's published results, and not timed here.",
        _NO_ARITHMETIC: f"{_NO_ARITHMETIC}: the device has no arithmetic in that precision, so it gets no speed.",
        "NaN": "(NaN): these updates were not finite, and so took no optimizer step.",
    }
    return " ".join([*sentences, *(words for mark, words in explained.items() if mark in shown)])
