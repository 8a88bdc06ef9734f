"""What the web page knows of each run and each cell, for its script to draw."""

from collections.abc import Iterable, Sequence
from typing import Any

from nanbench.bench.analysis.grouping import Arm, Row, Section
from nanbench.bench.analysis.margins import limit_of, tightest
from nanbench.bench.analysis.outcomes import Outcome, outcome_of, wer_of
from nanbench.bench.config.run_spec import digest
from nanbench.bench.records import Record
from nanbench.bench.report.findings import ending
from nanbench.bench.report.words import origins, recipe_title, row_text
from nanbench.findings.page import drawn_points

View = dict[str, Any]
_CURVES = {"loss": "training loss", "loss_scale": "loss scale", "gradient_norm": "gradient norm"}


class RunViews:
    """It holds a view of every run and of every cell, each under the name by which a link finds it."""

    def __init__(self, sections: Iterable[Section]) -> None:
        self.runs: dict[str, View] = {}
        self.cells: dict[str, View] = {}
        self._cell_names: dict[int, str] = {}
        for row in (row for section in sections for row in section.rows):
            for arm, runs in row.cells.items():
                self._add_cell(row, arm, runs)

    def name_of_cell(self, runs: Sequence[Record]) -> str:
        """`runs` is the very list that a row holds. Two cells may have equal lists, if they are one computation."""
        return self._cell_names[id(runs)]

    def _add_cell(self, row: Row, arm: Arm, runs: list[Record]) -> None:
        for run in runs:
            self.runs.setdefault(_name_of_run(run), _run_view(run, row))
        own = list(map(_name_of_run, runs))
        other_arm = _arm_to_compare(row, arm)
        others = [name for name in map(_name_of_run, row.at(*other_arm)) if name not in own]
        name = digest([arm, own])
        self._cell_names[id(runs)] = name
        self.cells[name] = {
            "title": f"{recipe_title(row.workload.recipe)}, {row_text(row)}",
            "arm": " ".join(arm),
            "ending": ending(runs),
            "origins": origins(runs),
            "runs": own,
            "otherArm": " ".join(other_arm),
            "otherEnding": ending(row.at(*other_arm)),
            "others": others,
        }


def _name_of_run(run: Record) -> str:
    """A key alone would not tell two runs on other data, or on other machines, apart."""
    return f"{run.key}-{digest([run.data.identity, run.hardware, run.code, run.final_loss])[:4]}"


def _arm_to_compare(row: Row, arm: Arm) -> Arm:
    """A system as reported is drawn beside its fix, and any remedy beside the system as reported."""
    if arm.variant != "reported":
        return Arm("reported", arm.precision)
    if row.at("fixed", arm.precision):
        return Arm("fixed", arm.precision)
    return Arm("reported", "fp32")


def _run_view(run: Record, row: Row) -> View:
    outcome = outcome_of(run)
    wer = wer_of(run)
    workload = row_text(row) + (", fork" if run.parent else "")
    return {
        "key": run.key,
        "system": recipe_title(run.recipe),
        "recipe": run.recipe,
        "workload": f"{run.corpus}, {workload}",
        "arm": f"{run.variant} {run.precision}",
        "seed": run.seed,
        "outcome": outcome,
        "ending": outcome.word if wer is None else f"{outcome.word}, WER {wer:.1f}%",
        "nanAt": (run.first_nonfinite_update or run.updates) if outcome is Outcome.NAN else None,
        "facts": _facts(run),
        "curves": _curves(run),
    }


def _facts(run: Record) -> dict[str, str]:
    facts = {"updates": f"{run.updates:,}", "why it ended": run.reason}
    if run.is_quoted:
        facts["quoted"] = "from nanbench's published results; it was not trained here"
    if run.parent:
        facts["forked"] = f"at update {run.parent.update} of {run.parent.key}"
    if run.diagnosis:
        facts["first appears in"] = origins([run])
        facts["diagnosis"] = run.diagnosis.explanation
        facts["made that step finite"] = "; ".join(run.diagnosis.remedies)
    facts["nearest to fp16's limit"] = str(tightest(run) or "")
    facts["hardware"] = f"{run.hardware}, emulated" if run.emulated else run.hardware
    facts["commit"] = run.commit
    facts["to train it again"] = f"nanbench reproduce {run.key}"
    return {name: text for name, text in facts.items() if text}


def _curves(run: Record) -> dict[str, list[tuple[int, float]]]:
    titles = dict(_CURVES)
    for name in run.curves:
        if limit_of(name):
            titles[name] = f"largest {name.replace('_', ' ')}"
    curves = {"held-out loss": drawn_points(run.held_out_curve)}
    updates = [int(update or 0) for update in run.curves.get("update", [])]
    for name, title in titles.items():
        curves[title] = drawn_points(zip(updates, run.curves.get(name, []), strict=False))
    return curves
