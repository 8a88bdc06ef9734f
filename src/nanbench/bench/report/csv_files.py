"""The tables' figures for other programs. A CSV file has every cell, also those that a table leaves out."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from nanbench.bench.analysis.comparisons import comparisons
from nanbench.bench.analysis.grouping import Arm, Row, Section, grouped, machines
from nanbench.bench.analysis.outcomes import Outcome, is_due_to_precision, outcome_of, outcomes, wer_of
from nanbench.bench.analysis.pretraining_sweeps import loss_of, rate_of
from nanbench.bench.analysis.ranking import rankings
from nanbench.bench.analysis.reading import Measured
from nanbench.bench.analysis.statistics import wer_over_seeds, wers, wilson_interval
from nanbench.bench.analysis.throughput import TIMED_ARMS, throughputs
from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.records import Record
from nanbench.bench.report.formats import csv_table
from nanbench.bench.report.throughput_tables import paper_gigabytes
from nanbench.bench.scoring.wer import WordErrors

Line = dict[str, Any]


def csv_files(measured: Measured, parts: list[Section]) -> dict[str, str]:
    """Returns their text by file name."""
    cells = [(_labels(part, row, arm), runs) for part in parts for row in part.rows for arm, runs in row.cells.items()]
    usual_cells = [(labels, runs) for labels, runs in cells if labels["precision"] != BF16_TRUE]
    every_run = [line for part in parts for line in _each_run(part)]
    lines = {
        "main": [line for line in every_run if line["precision"] != BF16_TRUE],
        "bf16_true": [line for line in every_run if line["precision"] == BF16_TRUE],
        "nan_incidence": [labels | _incidence(runs) for labels, runs in usual_cells],
        "wer": [labels | line for labels, runs in usual_cells for line in _wers(runs)],
        "throughput": list(_throughput(measured)),
        "speed": [line for speed in measured.speeds for line in speed.rows()],
        "differences": [line for part in parts for line in _differences(part)],
        "remedies": [line for part in parts for line in _remedies(part, measured)],
        "causes": [labels | _cause(run) for labels, runs in cells for run in runs if run.diagnosis],
        "margins": [labels | line for labels, runs in cells for line in _margins(runs)],
        "sweep": [_sweep(run) for part in parts for run in part.sweep],
        "pretraining_sweep": [_pretraining_sweep(run) for part in parts for run in part.pretraining_sweep],
    }
    return {f"{name}.csv": csv_table(some) for name, some in lines.items()}


def _labels(part: Section, row: Row, arm: Arm) -> Line:
    workload = row.workload
    runs = row.cells[arm]
    return {
        "recipe": workload.recipe,
        "corpus": workload.corpus,
        "workload": workload.name,
        **arm._asdict(),
        "stress": workload.stress,
        "size": workload.size,
        "updates": workload.budget,
        "budget": "short" if runs[0].is_short else "full",
        "settings": " ".join(f"{key}={value}" for key, value in row.settings.items()),
        "fork": bool(runs[0].parent),
        "repeat": row.repeat,
        "synthetic": runs[0].data.synthetic,
        "emulated": runs[0].emulated,
        "protocol": part.protocol,
        "hardware": machines(runs),
        "quoted": any(run.is_quoted for run in runs),
    }


def _each_run(part: Section) -> Iterator[Line]:
    for row in part.rows:
        for arm, runs in row.cells.items():
            for run in runs:
                is_blamed = is_due_to_precision(run, row.at(arm.variant, "fp32"))
                weight_use = run.weight_use.model_dump() if run.weight_use else {}
                yield _labels(part, row, arm) | _run(run) | {"due_to_precision": is_blamed} | weight_use


def _run(run: Record) -> Line:
    """`ran_as` is the variant in its record, which differs where two cells are one computation."""
    facts = {"seed": run.seed, "outcome": outcome_of(run), "wer": wer_of(run), "key": run.key}
    ending = {"ended_at": run.updates, "nan_ending": run.reason if run.ended_in_nan else None}
    return facts | {"ran_as": run.variant} | ending | {"hardware": run.hardware, "quoted": run.is_quoted}


def _incidence(runs: list[Record]) -> Line:
    counts = outcomes(runs)
    low, high = wilson_interval(counts[Outcome.NAN], len(runs))
    stored = {name: sum(run.outcome == name for run in runs) for name in ("diverged", "stalled", "finished")}
    return {"runs": len(runs), **{str(name): counts[name] for name in Outcome}, "low": low, "high": high} | stored


def _wers(runs: list[Record]) -> Iterator[Line]:
    tests = [score for run in runs for score in run.scores if score.split == "test"]
    if not tests:
        yield {"runs": 0}
    for (subset, condition, reading), scores in grouped(
        tests, lambda at: (at.subset, at.condition, at.reading)
    ).items():
        errors = [WordErrors.from_tally(score.tally) for score in scores]
        test = runs[0].data.splits.test
        if errors[0].words:
            yield {
                "test": f"{subset}, {condition}" if subset else condition,
                "reading": reading,
                "scored": f"{errors[0].utterances} of {test.utterances + test.lost}",
                "runs": len(errors),
                **dict(zip(("wer", "low", "high"), wer_over_seeds(errors), strict=True)),
                "median": median(each.wer or 0 for each in errors),
                "words": errors[0].words,
            }


def _throughput(measured: Measured) -> Iterator[Line]:
    for timed in throughputs(measured.records, measured.speeds):
        for arm in filter(timed.cells.__contains__, TIMED_ARMS):
            pace = timed.cells[arm]
            yield {
                "recipe": timed.recipe,
                **arm._asdict(),
                "hardware": timed.hardware,
                "speech_per_second": pace.speech_per_second if pace.is_native else None,
                "paper_memory_gb": paper_gigabytes(measured.memories, timed.recipe, arm),
                "size": timed.size,
                "batch_seconds": timed.batch_seconds,
                "peak_memory_mb": pace.peak_memory_mb,
                "in_turns": timed.in_turns,
                "timed_alone": pace.is_alone,
                "finite": pace.is_finite,
                "native": pace.is_native,
                "quoted": timed.is_quoted,
            }


def _differences(part: Section) -> Iterator[Line]:
    for row, arm, baseline, difference in comparisons(part.rows):
        against = {"against": " ".join(baseline), **difference._asdict(), "shown": difference.is_shown}
        yield _labels(part, row, arm) | against


def _remedies(part: Section, measured: Measured) -> Iterator[Line]:
    for ranking in rankings(part.rows):
        for rank, trial in enumerate(ranking.trials, 1):
            cost = ranking.cost(trial, measured.speeds)
            found = wers(trial.runs)
            facts: Line = {"median_wer": median(found) if found else None, "time": cost and cost.time.value}
            facts |= {"timed_on": cost and cost.hardware}
            yield _labels(part, trial.row, trial.arm) | {"rank": rank} | _incidence(trial.runs) | facts


def _cause(run: Record) -> Line:
    assert run.diagnosis
    facts = {name: getattr(run.diagnosis, name) for name in ("phase", "module", "op", "fails_in_fp32")}
    return {"seed": run.seed, "ended_at": run.updates, **facts, "remedy": next(iter(run.diagnosis.remedies), "")}


def _margins(runs: list[Record]) -> Iterator[Line]:
    for name in sorted({name for run in runs for name in run.peaks}):
        yield {"value": name, "largest": max(run.peaks.get(name, 0) for run in runs)}


def _sweep(run: Record) -> Line:
    axes = {name: getattr(run, name) for name in ("recipe", "corpus", "size", "stress", "variant", "precision")}
    return axes | {"updates": run.budget} | _run(run)


def _pretraining_sweep(run: Record) -> Line:
    return _sweep(run) | {"rate": rate_of(run), "held_out_loss": loss_of(run)}
