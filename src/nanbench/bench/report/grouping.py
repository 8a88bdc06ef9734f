"""Which records may share a table, and which a row."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from nanbench.bench.config.protocol import PRECISIONS, PROTOCOL
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.records import Record, slug_of
from nanbench.bench.scoring.wer import BY_CHARACTER

_FIRST_VARIANTS = {"reported": 0, "fixed": 1}


def grouped[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True, eq=False)
class Row:
    """Runs that differ only in precision and seed."""

    labels: dict[str, Any]
    runs: dict[str, list[Record]]
    overrides: str  # those that change what is trained
    twin: str  # tells apart rows that differ only in their recipe's file, or in its code

    @property
    def first(self) -> Record:
        return next(iter(self.runs.values()))[0]

    def labelled(self, overrides: str) -> dict[str, Any]:
        """With this text standing for the overrides."""
        note = f" ({overrides})" if overrides else ""
        kind = " [fork]" if self.first.parent else " [ramp]" * self.first.is_ramp
        return self.labels | {"variant": self.labels["variant"] + note + kind + self.twin}


@dataclass(frozen=True)
class Section:
    """Runs of one protocol and size, on the same data and in the same arithmetic."""

    title: str
    protocol: int
    rows: list[Row]
    records: list[Record]

    @property
    def labels(self) -> dict[str, Any]:
        first = self.records[0]
        names = {"hardware": machines(self.records), "size": first.size, "corpus": first.corpus}
        return {"protocol": self.protocol, **names, "synthetic": first.data.synthetic}

    def of(self, recipe: str) -> "Section":
        rows = [row for row in self.rows if row.first.recipe == recipe]
        return replace(self, rows=rows, records=[record for record in self.records if record.recipe == recipe])

    @property
    def shows_only_wer(self) -> bool:
        """One run of each cell, which finished its full budget, is no evidence about NaNs or remedies."""
        cells = [runs for row in self.rows for runs in row.runs.values()]
        return all(len(runs) == 1 and runs[0].is_full and runs[0].outcome == "finished" for runs in cells)

    @property
    def slug(self) -> str:
        first = self.records[0]
        return slug_of(
            f"{first.corpus} {first.size} {_arithmetic(first)} p{self.protocol} {first.data.fingerprint[:4]}"
        )

    @cached_property
    def notes(self) -> dict[str, str]:
        """A short name for each set of overrides, which would not fit a row."""
        overrides = dict.fromkeys(row.overrides for row in self.rows if row.overrides)
        return {"": ""} | {text: f"set {number}" for number, text in enumerate(overrides, 1)}

    @property
    def _dated_recipes(self) -> list[str]:
        return sorted({record.recipe for record in self.records if not record.holds_under(PROTOCOL)})

    @cached_property
    def caption(self) -> str:
        first = self.records[0]
        train = first.data.splits.train
        seeds = ", ".join(map(str, sorted({record.seed for record in self.records})))
        sentences = [
            f"Corpus: {first.corpus} ({train.utterances} training utterances, {train.seconds / 60:.0f} minutes).",
            f"Size: {first.size}. Hardware: {machines(self.records)}. Seeds: {seeds}. Protocol {self.protocol}.",
        ]
        if first.data.synthetic:
            sentences.append("The speech and the lips are synthetic.")
        if first.data.fingerprint == REENCODED_GRID.fingerprint:
            sentences.append("This copy of GRID is re-encoded as H.264.")
        if any(record.counts_characters for record in self.records):
            sentences.append(BY_CHARACTER)
        if any("[run " in row.twin for row in self.rows):
            sentences.append("Runs of one cell that differ, as after an edit or on another CPU, have a row each.")
        if any(record.emulated for record in self.records):
            sentences.append("bf16 and fp16 are emulated on a CPU.")
        if self.protocol < PROTOCOL and (dated := self._dated_recipes):
            sentences.append(f"Protocol {PROTOCOL} corrects the half-precision sums in runs of {', '.join(dated)}.")
        if any(record.is_short for record in self.records):
            sentences.append("A short budget shows early failures only, and not the WER that a recipe can reach.")
        if any(record.stress != 1 for record in self.records):
            sentences.append("Stress multiplies the learning rate; a ramp rises to it slowly.")
        if forks := sum(bool(record.parent) for record in self.records):
            sentences.append(f"Forks, which go on from another run's checkpoint, are {forks} of these runs.")
        return " ".join(sentences)


def machines(records: Iterable[Record]) -> str:
    return "; ".join(sorted({record.hardware for record in records}))


def _arithmetic(record: Record) -> str:
    """All CPUs emulate the same one, and differ only in the order of their sums."""
    return "CPU" if record.on_cpu else record.hardware


def sections(records: list[Record], *, by_machine: bool = False) -> list[Section]:
    def place(run: Record) -> tuple[str, str, str, str]:
        return run.hardware if by_machine else _arithmetic(run), run.size, run.corpus, run.data.fingerprint

    groups = {
        (protocol, *key): some
        for key, alike in grouped(records, place).items()
        for protocol, some in _by_protocol(alike).items()
    }
    firsts = [(key[0], group[0]) for key, group in groups.items()]
    return [
        Section(_title(key[0], group[0], firsts), key[0], _rows(group), group) for key, group in sorted(groups.items())
    ]


def _by_protocol(records: list[Record]) -> dict[int, list[Record]]:
    """A run that several protocols give alike stands beside the runs of each. It opens no table of its own."""
    bound = {run.protocol for run in records if not all(map(run.holds_under, range(1, PROTOCOL + 1)))}
    protocols = bound or {max(run.protocol for run in records)}
    groups = {protocol: [run for run in records if run.holds_under(protocol)] for protocol in protocols}
    left = [run for run in records if not any(map(run.holds_under, protocols))]
    return groups | (_by_protocol(left) if left else {})


def _title(protocol: int, first: Record, firsts: list[tuple[int, Record]]) -> str:
    """Names a GPU, and whatever else tells this section from another of its size and corpus."""
    alike = [(number, other) for number, other in firsts if (other.size, other.corpus) == (first.size, first.corpus)]
    namesakes = [other for _, other in alike]
    words = [f"{first.size} on {first.corpus}"]
    if not first.on_cpu or any(not other.on_cpu for other in namesakes):
        words.append(_arithmetic(first))
    if any(number != protocol for number, _ in alike):
        words.append(f"protocol {protocol}")
    if len({other.data.fingerprint for other in namesakes}) > 1:
        words.append(f"data {first.data.fingerprint[:4]}")
    return ", ".join(words)


def distinct_runs(records: list[Record]) -> list[Record]:
    """Of one cell. A record that is given twice, or repeated to every digit, is still one run."""
    runs: list[Record] = []
    for record in records:
        runs = [run for run in runs if not run.repeats(record)] + [record]
    return sorted(runs, key=lambda run: (run.outcome, run.final_loss or 0))


def _row_key(run: Record) -> tuple[Any, ...]:
    # Where a fork stops depends on its parent's seed.
    settings = json.dumps(run.config | {"stop_at": None}, sort_keys=True) if run.parent else run.settings_key
    variant = _FIRST_VARIANTS.get(run.variant, 2), run.variant
    return run.recipe, -run.budget, variant, run.stress, bool(run.parent), run.config.get("reshuffled", False), settings


def _rows(records: list[Record]) -> list[Row]:
    groups = grouped(records, _row_key)
    alike = Counter(key[:-1] for key in groups)
    rows = []
    for key in sorted(groups):
        first = groups[key][0]
        labels = {
            "recipe": first.recipe,
            "variant": first.variant,
            "stress": first.stress,
            "updates": first.budget,
            "budget": "short" if first.is_short else "full",
        }
        cells = [
            distinct_runs(some) for _, some in sorted(grouped(groups[key], lambda r: (r.precision, r.seed)).items())
        ]
        for number, runs in enumerate(zip_longest(*cells), 1):
            found = grouped(filter(None, runs), lambda r: r.precision)
            twin = f" [{first.settings_key}]" * (alike[key[:-1]] > 1) + f" [run {number}]" * (number > 1)
            rows.append(
                Row(labels, {name: found[name] for name in PRECISIONS if name in found}, _overrides(first), twin)
            )
    return rows


def _overrides(record: Record) -> str:
    """Those that change what is trained. Budgets and the extent of scoring have their own columns."""
    shown = [
        f"{key}={json.dumps(value)}"
        for key, value in sorted(record.overrides.items())
        if not key.endswith("updates") and not key.startswith("decoding")
    ]
    return ", ".join(shown)
