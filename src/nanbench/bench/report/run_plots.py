"""The picture of a late failure: the same seeds in each precision, and with the fix."""

from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nanbench.bench.analysis.grouping import Arm, Row, Section
from nanbench.bench.analysis.margins import limit_of, tightest
from nanbench.bench.config.run_spec import digest
from nanbench.bench.records import Record, slug_of
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.plots import COLOURS, Plot, as_svg, plain_log_scale
from nanbench.bench.report.words import recipe_title, row_text

_SEEDS_DRAWN = 10
# In the order of drawing, so that the failure lies on top.
_COLOURS = {
    Arm("reported", "fp32"): COLOURS["fp32"],
    Arm("reported", "bf16"): COLOURS["bf16"],
    Arm("fixed", "fp16"): COLOURS["fixed"],
    Arm("reported", "fp16"): COLOURS["reported"],
}


def failure_plot(row: Row, section: Section) -> Plot | None:
    """Draws a row in which `reported` trained for a while in fp16, and then failed."""
    failed = [run for run in row.at("reported", "fp16") if run.ended_in_nan and len(run.held_out_curve) > 1]
    margins = list(filter(None, (tightest(run) for run in failed if not run.parent)))
    if not margins:
        return None
    title = f"{recipe_title(row.workload.recipe)}, {row_text(row)}"
    runs = [run for arm in _COLOURS for run in row.at(*arm)]
    legend = f"{title}. Each line is one seed. {data_note(runs)}"
    mark = digest([title, section.arithmetic, section.protocol, row.workload])
    name = f"{slug_of(row.workload.recipe)[:40]}-{mark[:6]}.svg"
    picture = as_svg(partial(_figure, row, min(margins).name))
    return Plot(name, legend, picture, hardware_note(runs, section.protocol))


def _figure(row: Row, gauge: str) -> Figure:
    figure = Figure((8, 3.1), layout="constrained")
    loss, size = figure.subplots(1, 2)
    for arm, colour in _COLOURS.items():
        for run in row.at(*arm)[:_SEEDS_DRAWN]:
            _draw(loss, run, list(run.held_out_curve), colour)
            sizes = zip(run.curves.get("update", []), run.curves.get(gauge, []), strict=False)
            _draw(size, run, list(sizes), colour)
    _label(loss, "held-out loss")
    _label(size, f"largest {gauge.replace('_', ' ')}")
    limit = limit_of(gauge)
    if limit:
        size.axhline(limit, color="black", linewidth=0.7, linestyle="--")
        size.annotate("the limit in fp16", (0.02, limit), (0, 3), ("axes fraction", "data"), "offset points")
        size.set_ylim(top=max(size.get_ylim()[1], 4 * limit))  # room for that label
    drawn = {arm: colour for arm, colour in _COLOURS.items() if row.at(*arm)}
    lines = [Line2D([], [], color=colour, label=" ".join(arm)) for arm, colour in drawn.items()]
    cross = Line2D([], [], color=COLOURS["reported"], marker="x", markeredgewidth=2, linestyle="", label="NaN")
    figure.legend(handles=[*lines, cross], loc="outside upper center", ncols=5, frameon=False)
    return figure


def _draw(axes: Any, run: Record, points: list[tuple[Any, Any]], colour: str) -> None:
    points = [point for point in points if point[1]]
    if not points:
        return
    axes.plot(*zip(*points, strict=True), color=colour, linewidth=1, alpha=0.7)
    if run.ended_in_nan:
        axes.plot(run.updates + 1, points[-1][1], "x", color=colour, markersize=8, markeredgewidth=2, zorder=3)


def _label(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="update")
    plain_log_scale(axes.yaxis)
    bottom, top = axes.get_ylim()
    if top < 100 * bottom:  # or it might have a single tick
        axes.locator_params("y", subs=(1, 2, 5))
