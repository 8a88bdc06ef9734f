"""What a table says of its runs: the corpus, the size, the hardware and the seeds, and what to beware of."""

from collections.abc import Iterator, Sequence

from nanbench.bench.analysis.grouping import Row, machines, runs_of
from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.records import Record
from nanbench.bench.report.words import span_text
from nanbench.bench.scoring.wer import BY_CHARACTER

FORK_MARK = "†"
QUOTE_MARK = "§"


def data_note(runs: Sequence[Record]) -> str:
    """Says what these runs were trained on, at what size, and with which seeds."""
    corpora = dict.fromkeys(map(_corpus, runs))
    sizes = ", ".join(sorted({run.size for run in runs}))
    seeds = ", ".join(map(str, sorted({run.seed for run in runs})))
    sentences = [f"Corpus: {'; '.join(corpora)}. Size: {sizes}. Seeds: {seeds}."]
    if any(run.is_quoted for run in runs):
        sentences.insert(0, authorship(runs))
    if any(run.counts_characters for run in runs):
        sentences.append(BY_CHARACTER)
    return " ".join(sentences)


def hardware_note(runs: Sequence[Record], protocol: int) -> str:
    """Says where these runs were trained, and under which protocol. A page says that once for all its tables."""
    sentences = [f"Hardware: {machines(runs)}."]
    if any(run.emulated for run in runs):
        sentences.append("bf16 and fp16 are emulated on a CPU.")
    if protocol < PROTOCOL:
        sentences.append(f"Protocol {protocol}, which protocol {PROTOCOL} corrects.")
    else:
        sentences.append(f"Protocol {protocol}.")
    return " ".join(sentences)


def authorship(runs: Sequence[Record]) -> str:
    """Says how many of these runs the reader trained, so that a quoted one never passes for their own."""
    distinct = {id(run): run for run in runs}.values()
    quoted = sum(run.is_quoted for run in distinct)
    return (
        f"{QUOTE_MARK} Quoted from nanbench's published results, and not trained here: {quoted} run(s). "
        f"Trained here: {len(distinct) - quoted}."
    )


def marks(runs: Sequence[Record]) -> str:
    return FORK_MARK * bool(runs[0].parent) + QUOTE_MARK * any(run.is_quoted for run in runs)


def caption(legend: str, rows: Sequence[Row]) -> str:
    runs = runs_of(rows)
    return " ".join([legend, *_warnings(rows, runs), data_note(runs)])


def _corpus(run: Record) -> str:
    train = run.data.splits.train
    notes = [f"{train.utterances} training utterances", f"{train.seconds / 60:.0f} minutes"]
    if run.data.synthetic:
        notes.append("synthetic speech and lips")
    if run.data.fingerprint == REENCODED_GRID.fingerprint:
        notes.append("re-encoded as H.264")
    return f"{run.corpus} ({', '.join(notes)})"


def _warnings(rows: Sequence[Row], runs: list[Record]) -> Iterator[str]:
    if any(run.stress != 1 for run in runs):
        yield "×N is a stress: it multiplies the peak learning rate."
    lengths = [(run.config.get("stop_at") or run.budget) - run.parent.update for run in runs if run.parent]
    if lengths:
        yield (
            f"{FORK_MARK} A short fork, not a whole run. It goes on from another run's checkpoint for "
            f"{span_text(lengths)} updates, so it shows only a failure that comes at once."
        )
    if any(run.is_short for run in runs):
        yield "A run of fewer updates than its recipe's shows early failures only, and may end before it has learned."
    if any(row.repeat > 1 for row in rows):
        yield 'A row marked "again" has other runs of the same cells, as after an edit or on another CPU.'
