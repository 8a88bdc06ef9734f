"""The picture of the sweep that chose a hard workload."""

from functools import partial
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nanbench.bench.analysis.grouping import Arm, Section, grouped
from nanbench.bench.analysis.outcomes import wer_of
from nanbench.bench.analysis.sweeps import RULE, hard_stress, highest_good_wer
from nanbench.bench.records import Record, slug_of
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.plots import COLOURS, Plot, as_svg, plain_log_scale
from nanbench.bench.report.words import recipe_title

_NAN_HEIGHT = 112
_WORST_WER = 100
_OTHER_COLOURS = ("#0072b2", "#e69f00", "#56b4e9", "#d55e00")


def sweep_plot(section: Section) -> Plot | None:
    if not any(not run.is_nominal for run in section.sweep):
        return None
    legend = f"The sweep of the peak rate. Each mark is one run. {RULE} {data_note(section.sweep)}"
    name = f"sweep-{slug_of(section.arithmetic)}-p{section.protocol}.svg"
    picture = as_svg(partial(_figure, section.sweep))
    return Plot(name, legend, picture, hardware_note(section.sweep, section.protocol))


def _figure(runs: list[Record]) -> Figure:
    by_recipe = grouped(runs, lambda run: run.recipe)
    colours: dict[Arm, str] = {}
    for arm in sorted({_arm(run) for run in runs}, reverse=True):
        other = _OTHER_COLOURS[len(colours) % len(_OTHER_COLOURS)]
        colours[arm] = COLOURS[arm.precision] if arm.variant == "reported" else other
    figure = Figure((max(6, 2.6 * len(by_recipe)), 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_recipe), sharey=True, squeeze=False)[0]
    for axes, recipe in zip(panels, sorted(by_recipe), strict=True):
        _panel(axes, by_recipe[recipe], colours)
    panels[0].set_ylabel("validation WER, %")
    figure.supxlabel("peak learning rate, as a multiple of the recipe's own", fontsize=9)
    marks = [Line2D([], [], color=colour, marker="o", label=" ".join(arm)) for arm, colour in colours.items()]
    marks.append(Line2D([], [], color="black", linewidth=0.7, linestyle=":", label="nominal, and 10 points"))
    figure.legend(handles=marks, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _panel(axes: Any, runs: list[Record], colours: dict[Arm, str]) -> None:
    stressed = [run for run in runs if not run.is_nominal]
    for place, (arm, some) in enumerate(sorted(grouped(stressed, _arm).items(), reverse=True)):
        _curve(axes, some, colours[arm], place)
    limit = highest_good_wer(runs)
    if limit is not None:
        axes.axhline(limit, color="black", linewidth=0.7, linestyle=":")
    hard = hard_stress(runs)
    axes.set(title=f"{recipe_title(runs[0].recipe)}\n" + (f"hard: ×{hard:g}" if hard else "no hard workload"))
    stresses = sorted({run.stress for run in stressed})
    plain_log_scale(axes.xaxis)
    axes.set_xticks(stresses, [f"×{stress:g}" for stress in stresses])
    axes.set_yticks([0, 25, 50, 75, _WORST_WER, _NAN_HEIGHT], ["0", "25", "50", "75", "≥100", "NaN"])


def _curve(axes: Any, runs: list[Record], colour: str, place: int) -> None:
    middles = []
    for stress, seeds in sorted(grouped(runs, lambda run: run.stress).items()):
        heights = [_NAN_HEIGHT if wer is None else min(wer, _WORST_WER) for wer in map(wer_of, seeds)]
        middles.append((stress, median(heights)))
        for number, height in enumerate(heights):
            nudge = 1.008 ** (number - len(seeds) / 2 + 0.5 + place / 2)  # so that no mark hides another
            axes.plot(stress * nudge, height, "x" if height == _NAN_HEIGHT else "o", color=colour, markersize=4.5)
    axes.plot(*zip(*middles, strict=True), color=colour, linewidth=0.7)


def _arm(run: Record) -> Arm:
    return Arm(run.variant, run.precision)
