"""The table of throughput and memory, for each machine."""

from collections.abc import Iterator, Sequence

from nanbench.bench.analysis.grouping import SIX_ARMS, Arm, grouped
from nanbench.bench.analysis.memory import Memory
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.analysis.speed import pace_text
from nanbench.bench.analysis.throughput import TIMED_ARMS, Pace, Throughput, throughputs
from nanbench.bench.report.captions import QUOTE_MARK
from nanbench.bench.report.table import Table
from nanbench.bench.report.words import recipe_title

_BUSY_MARK = "‡"
_NO_ARITHMETIC = "n/a"


def paper_gigabytes(memories: Sequence[Memory], recipe: str, arm: Arm) -> float | None:
    own = (each for each in memories if (each.recipe, each.size, each.overrides) == (recipe, "paper", {}))
    return next((each.gigabytes(*arm) for each in own), None)


def _speed_and_memory(timed: Throughput, arm: Arm, memories: Sequence[Memory]) -> str:
    speed = _speed_text(timed.cells.get(arm), is_quoted=timed.is_quoted)
    gigabytes = paper_gigabytes(memories, timed.recipe, arm)
    return f"{speed} / {gigabytes:.1f} GB" if gigabytes else speed


def _speed_text(pace: Pace | None, *, is_quoted: bool) -> str:
    if pace is None:
        return "–"
    if not pace.is_native:
        return _NO_ARITHMETIC
    text = pace_text(pace.speech_per_second)
    if not pace.is_alone:
        text += _BUSY_MARK
    if is_quoted:
        text += QUOTE_MARK
    if not pace.is_finite:
        text += " (NaN)"
    return text


def throughput_tables(measured: Measured) -> Iterator[Table]:
    everything = throughputs(measured.records, measured.speeds)
    by_machine = grouped(everything, lambda each: (each.hardware, each.in_turns))
    for _, some in sorted(by_machine.items()):
        yield _table(some, measured.memories)


def _table(timings: list[Throughput], memories: Sequence[Memory]) -> Table:
    """TF32 gets columns only where it was timed."""
    arms = [arm for arm in TIMED_ARMS if arm in SIX_ARMS or any(arm in timed.cells for timed in timings)]
    lines = []
    for timed in sorted(timings, key=lambda timed: (timed.recipe == "w2v2_finetune", timed.recipe)):
        cells = [_speed_and_memory(timed, arm, memories) for arm in arms]
        lines.append([recipe_title(timed.recipe), f"{timed.size}, {timed.batch_seconds:.0f} s", *cells])
    shown = "".join(text for line in lines for text in line[2:])
    sentences = [_legend(shown, in_turns=timings[0].in_turns)]
    if any(memory.is_quoted for memory in memories):
        sentences.append("The memory is quoted from nanbench's published results.")
    corpora = ", ".join(sorted({timed.corpus or "noise" for timed in timings}))
    sentences.append(f"Batches: {corpora}. Timed on: {timings[0].hardware}.")
    return Table("Throughput", ["system", "size, batch", *map(" ".join, arms)], lines, " ".join(sentences))


def _legend(shown: str, *, in_turns: bool) -> str:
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
