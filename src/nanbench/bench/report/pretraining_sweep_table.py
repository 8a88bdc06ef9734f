"""The table of the sweep that chose each pre-training rate."""

from collections.abc import Sequence

from nanbench.bench.analysis.grouping import Arm, Section, grouped
from nanbench.bench.analysis.pretraining_sweeps import RULE, chosen_rate, guessing_loss, loss_of, rate_of
from nanbench.bench.analysis.sweeps import DECIDING
from nanbench.bench.records import Record
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.table import Table
from nanbench.bench.report.words import rate_text, recipe_title


def pretraining_sweep_table(section: Section) -> Table:
    sweep = section.pretraining_sweep
    rates = sorted(set(map(rate_of, sweep)))
    by_line = grouped(sweep, lambda run: (run.recipe, Arm(run.variant, run.precision)))
    lines = [_line(recipe, arm, runs, rates) for (recipe, arm), runs in sorted(by_line.items())]
    header = ["system", *map(rate_text, rates), "guessing", "chosen"]
    legend = f"The held-out loss of each seed after pre-training, in nats, by the peak rate. {RULE} {data_note(sweep)}"
    return Table("The sweep of the pre-training rate", header, lines, legend, hardware_note(sweep, section.protocol))


def _line(recipe: str, arm: Arm, runs: list[Record], rates: Sequence[float]) -> list[str]:
    name = recipe_title(recipe)
    if arm != DECIDING:
        name += f", {arm.variant} {arm.precision}"
    by_rate = grouped(sorted(runs, key=lambda run: run.seed), rate_of)
    losses = [", ".join(_loss_text(loss_of(run)) for run in by_rate.get(rate, [])) for rate in rates]
    chosen = chosen_rate(runs)
    return [name, *losses, _loss_text(guessing_loss(runs)), rate_text(chosen) if chosen else ""]


def _loss_text(loss: float | None) -> str:
    return "NaN" if loss is None else f"{loss:.2f}"
