"""The plots of runs from scratch, as SVG text that is the same on every machine."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.formats import markdown_text
from nanbench.bench.report.margins import headroom_curve
from nanbench.bench.report.verdicts import Verdict, failures, incidence_interval

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {"fp32": "#555555", "bf16": "#009e73", "fp16": "#cc79a7", "reported": "#d55e00", "fixed": "#0072b2"}
_MARKERS = {"fp32": "s", "bf16": "D", "fp16": "o", "reported": "o", "fixed": "s"}
_VARIANTS = ("reported", "fixed")
_SEEDS_DRAWN = 10
_STYLE: Any = {
    "font.size": 9,
    "font.family": ["DejaVu Sans", "sans-serif"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a recipe's name is a user's text
    "svg.fonttype": "none",
    "svg.hashsalt": "nanbench",
}


@dataclass(frozen=True)
class Plot:
    name: str
    legend: str
    svg: str

    def markdown(self, folder: str = "") -> str:
        return f"![{markdown_text(self.legend)}]({folder}{self.name})\n\n{markdown_text(self.legend)}\n"


def _share_with_bars(runs: list[Record]) -> tuple[float, list[list[float]]]:
    share, (low, high) = 100 * len(failures(runs)) / len(runs), incidence_interval(runs)
    return share, [[max(0, share - low)], [max(0, high - share)]]


def _key(figure: Figure, names: tuple[str, ...]) -> None:
    marks = [Line2D([], [], color=COLOURS[name], marker=_MARKERS[name], label=name) for name in names]
    figure.legend(handles=marks, loc="outside upper center", ncols=len(names), frameon=False)


def _incidence(verdicts: list[Verdict]) -> Figure | None:
    trials = [(verdict.recipe, trial) for verdict in verdicts if (trial := verdict.decisive)]
    if not trials:
        return None
    figure = Figure((8, 1.2 + 0.45 * len(trials)), layout="constrained")
    for axes, variant in zip(figure.subplots(1, 2, sharey=True), _VARIANTS, strict=True):
        for row, (_, trial) in enumerate(trials):
            axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2" if row % 2 else "white", linewidth=0)
            for offset, precision in zip((-0.27, 0, 0.27), PRECISIONS, strict=True):
                if runs := trial.runs(variant, precision):
                    share, bars = _share_with_bars(runs)
                    style = {"color": COLOURS[precision], "marker": _MARKERS[precision], "markersize": 5}
                    axes.errorbar(share, row + offset, xerr=bars, linewidth=1, **style)
        axes.set(title=variant, xlabel="runs that diverged, %", xlim=(-4, 104), ylim=(len(trials) - 0.5, -0.5))
        axes.set_yticks(range(len(trials)), [f"{recipe} ×{trial.stress:g}" for recipe, trial in trials])
    _key(figure, PRECISIONS)
    return figure


def _draw_run(axes: Any, run: Record, values: list[float | None]) -> None:
    updates, colour = run.curves.get("update", []), COLOURS[run.variant]
    points = [point for point in zip(updates, values, strict=False) if point[1] is not None]
    if points:
        axes.plot(*zip(*points, strict=True), color=colour, linewidth=0.9, alpha=0.7)
    if run.outcome == "diverged":
        axes.plot(run.updates + 1, 0.04, "x", color=colour, transform=axes.get_xaxis_transform())


def _run_up(verdicts: list[Verdict]) -> Figure | None:
    trials = [(verdict.recipe, verdict.failing) for verdict in verdicts if verdict.failing]
    if not trials:
        return None
    figure = Figure((9, 0.8 + 1.6 * len(trials)), layout="constrained")
    grid = figure.subplots(len(trials), 3, squeeze=False, sharex="row")
    for (loss, scale, bits), (recipe, trial) in zip(grid, trials, strict=True):
        loss.set_ylabel(f"{recipe} ×{trial.stress:g}")
        bits.axhline(0, color="black", linewidth=0.6)
        for run in [run for variant in _VARIANTS[::-1] for run in trial.runs(variant, "fp16")[:_SEEDS_DRAWN]]:
            _draw_run(loss, run, run.curves.get("loss", []))
            _draw_run(scale, run, [math.log2(value) if value else None for value in run.curves.get("loss_scale", [])])
            _draw_run(bits, run, headroom_curve(run))
        if 0 < 30 * loss.dataLim.y0 < loss.dataLim.y1:
            loss.set_yscale("log")
            loss.yaxis.set_major_formatter("{x:g}")
            loss.minorticks_off()
        scale.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        loss.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for top, bottom, title in zip(
        grid[0], grid[-1], ("loss", "loss scale, as a power of 2", "headroom, bits"), strict=True
    ):
        top.set_title(title)
        bottom.set_xlabel("update")
    _key(figure, _VARIANTS)
    return figure


def _survival(verdicts: list[Verdict]) -> Figure | None:
    laddered = [verdict for verdict in verdicts if len(verdict.ladder) > 1]
    if not laddered:
        return None
    figure = Figure((max(4, 2.25 * len(laddered)), 2.7), layout="constrained")
    row = figure.subplots(1, len(laddered), sharey=True, squeeze=False)[0]
    for axes, verdict in zip(row, laddered, strict=True):
        for nudge, variant in zip((0.94, 1.06), _VARIANTS, strict=True):
            rungs = [(trial.stress, trial.runs(variant, "fp16")) for trial in verdict.ladder]
            # A rung that was not run breaks the line, which would otherwise claim a value for it.
            shares = [_share_with_bars(runs) if runs else (math.nan, [[0], [0]]) for _, runs in rungs]
            bars = [[bars[side][0] for _, bars in shares] for side in (1, 0)]
            style = {"color": COLOURS[variant], "marker": _MARKERS[variant], "markersize": 4, "elinewidth": 0.6}
            axes.errorbar([nudge * stress for stress, _ in rungs], [100 - share for share, _ in shares], bars, **style)
        axes.set(title=verdict.recipe, xlabel="stress", xscale="log", ylim=(-5, 105))
        axes.minorticks_off()
        axes.set_xticks([trial.stress for trial in verdict.ladder], [f"{trial.stress:g}" for trial in verdict.ladder])
    row[0].set_ylabel("runs that stayed finite, %")
    _key(figure, _VARIANTS)
    return figure


_PLOTS: tuple[tuple[str, str, Callable[[list[Verdict]], Figure | None]], ...] = (
    (
        "incidence",
        "Incidence with its 95% interval, at the stress where each recipe's remedies are judged. "
        "What has no mark was not run there.",
        _incidence,
    ),
    (
        "run-up",
        "The run-up to each failure in fp16, with a line for each seed. A cross marks where a run ended. "
        "A loss jumps where pre-training gives way to another objective.",
        _run_up,
    ),
    ("survival", "Survival in fp16 against stress, with 95% intervals. A gap is a rung that was not run.", _survival),
)


def _fix_layout(figure: Figure) -> None:
    """The layout's solver gives other last digits in each process."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position().get_points().round(3)))


def as_svg(draw: Callable[[], Figure | None]) -> str:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        if (figure := draw()) is None:
            return ""
        _fix_layout(figure)
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def plots(verdicts: list[Verdict], slug: str) -> Iterator[Plot]:
    for name, legend, draw in _PLOTS:
        if svg := as_svg(partial(draw, verdicts)):
            yield Plot(f"{name}-{slug}.svg", legend, svg)
