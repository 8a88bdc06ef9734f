"""The picture of a failure beside its fix, and that of the sweep which chose the workload."""

from functools import partial
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nanbench.bench.analysis.grouping import Arm, Row, Section, grouped
from nanbench.bench.analysis.margins import limit_of, tightest
from nanbench.bench.analysis.outcomes import COLLAPSED_ABOVE, wer_of
from nanbench.bench.analysis.sweeps import RULE, hard_stress
from nanbench.bench.config.cell import digest
from nanbench.bench.records import Record, slug_of
from nanbench.bench.report.captions import source
from nanbench.bench.report.plots import COLOURS, Plot, as_svg, plain_log_scale
from nanbench.bench.report.words import recipe_title, row_text

_SEEDS_DRAWN = 10
_NAN_HEIGHT, _WORST_WER = 112, 100
_OTHER_COLOURS = ("#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def _draw(axes: Any, run: Record, points: list[tuple[Any, Any]], colour: str) -> None:
    if points := [point for point in points if point[1]]:
        axes.plot(*zip(*points, strict=True), color=colour, linewidth=1, alpha=0.75)
        if run.outcome == "diverged":
            axes.plot(run.updates + 1, points[-1][1], "x", color=colour, markersize=8, markeredgewidth=2, zorder=3)


def _failure(row: Row, gauge: str) -> Figure:
    figure = Figure((8, 2.9), layout="constrained")
    loss, size = figure.subplots(1, 2)
    for variant in ("fixed", "reported"):
        for run in row.at(variant, "fp16")[:_SEEDS_DRAWN]:
            _draw(loss, run, list(run.held_out_curve), COLOURS[variant])
            sizes = zip(run.curves.get("update", []), run.curves.get(gauge, []), strict=False)
            _draw(size, run, list(sizes), COLOURS[variant])
    size.axhline(limit := limit_of(gauge), color="black", linewidth=0.7, linestyle="--")
    size.annotate("the limit in fp16", (0.02, limit), (0, 3), ("axes fraction", "data"), "offset points")
    for axes, title in ((loss, "held-out loss"), (size, f"largest {gauge.replace('_', ' ')}")):
        axes.set(title=title, xlabel="update")
        plain_log_scale(axes.yaxis)
        if limit and axes is size:
            axes.set_ylim(top=max(axes.get_ylim()[1], 4 * limit))  # room for the limit's label
        if axes.get_ylim()[1] < 30 * axes.get_ylim()[0]:  # or it might have a single tick
            axes.locator_params("y", subs=(1, 2, 5))
    lines = [Line2D([], [], color=COLOURS[name], label=f"{name}, in fp16") for name in ("reported", "fixed")]
    cross = Line2D([], [], color=COLOURS["reported"], marker="x", markeredgewidth=2, linestyle="", label="NaN")
    figure.legend(handles=[*lines, cross], loc="outside upper center", ncols=3, frameon=False)
    return figure


def failure_plot(row: Row, section: Section) -> Plot | None:
    """Of a row in which `reported` trained for a while in fp16, and then failed."""
    failed = [run for run in row.at("reported", "fp16") if run.outcome == "diverged" and len(run.held_out_curve) > 1]
    if not (margins := [margin for run in failed if not run.parent and (margin := tightest(run))]):
        return None
    title = f"{recipe_title(row.workload.recipe)}, {row_text(row)}"
    runs = [*row.at("reported", "fp16"), *row.at("fixed", "fp16")]
    legend = f"{title}. Each line is one seed. {source(runs, section.protocol)}"
    name = f"{slug_of(row.workload.recipe)[:40]}-{digest([legend, row.workload])[:6]}.svg"
    return Plot(name, legend, as_svg(partial(_failure, row, min(margins).name)))


def _sweep_panel(axes: Any, runs: list[Record], colours: dict[Arm, str]) -> None:
    for place, (arm, some) in enumerate(sorted(grouped(runs, _arm).items(), reverse=True)):
        middles = []
        for stress, seeds in sorted(grouped(some, lambda run: run.stress).items()):
            heights = [_NAN_HEIGHT if (wer := wer_of(run)) is None else min(wer, _WORST_WER) for run in seeds]
            middles.append((stress, median(heights)))
            for number, height in enumerate(heights):
                marker, nudge = (
                    "x" if height == _NAN_HEIGHT else "o",
                    1.012 ** (number - len(seeds) / 2 + 0.5 + place / 2),
                )
                axes.plot(stress * nudge, height, marker, color=colours[arm], markersize=4.5)
        axes.plot(*zip(*middles, strict=True), color=colours[arm], linewidth=0.7)
    hard, stresses = hard_stress(runs), sorted({run.stress for run in runs})
    axes.axhline(COLLAPSED_ABOVE, color="black", linewidth=0.5, linestyle=":")
    axes.set(title=f"{recipe_title(runs[0].recipe)}\n" + (f"hard: ×{hard:g}" if hard else "no hard workload"))
    plain_log_scale(axes.xaxis)
    axes.set_xticks(stresses, [f"×{stress:g}" for stress in stresses])
    axes.set_yticks([0, 25, 50, 75, _WORST_WER, _NAN_HEIGHT], ["0", "25", "50", "75", "≥100", "NaN"])


def _arm(run: Record) -> Arm:
    return Arm(run.variant, run.precision)


def _sweep(runs: list[Record]) -> Figure:
    by_recipe, colours = grouped(runs, lambda run: run.recipe), dict[Arm, str]()
    for arm in sorted({_arm(run) for run in runs}, reverse=True):
        own = COLOURS.get(arm.variant) if arm.precision == "fp16" else None
        colours[arm] = own or _OTHER_COLOURS[len(colours) % len(_OTHER_COLOURS)]
    figure = Figure((max(4.5, 2.3 * len(by_recipe)), 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_recipe), sharey=True, squeeze=False)[0]
    for axes, recipe in zip(panels, sorted(by_recipe), strict=True):
        _sweep_panel(axes, by_recipe[recipe], colours)
    panels[0].set_ylabel("validation WER, %")
    figure.supxlabel("peak learning rate, as a multiple of the recipe's own", fontsize=9)
    marks = [Line2D([], [], color=colour, marker="o", label=" ".join(arm)) for arm, colour in colours.items()]
    figure.legend(handles=marks, loc="outside upper center", ncols=min(5, len(marks)), frameon=False)
    return figure


def sweep_plot(section: Section) -> Plot | None:
    if not section.sweep:
        return None
    legend = f"The sweep of the peak rate. Each mark is one run. {RULE} {source(section.sweep, section.protocol)}"
    name = f"sweep-{slug_of(section.arithmetic)}-p{section.protocol}.svg"
    return Plot(name, legend, as_svg(partial(_sweep, section.sweep)))
