"""One picture of a ramp: it learns, its headroom runs out, it fails, and its forks go on."""

from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from nanbench.bench.config.learning import LEARNED_SHARE
from nanbench.bench.records import Record, slug_of
from nanbench.bench.report.families import Effect, Family, Study
from nanbench.bench.report.family_tables import effect_text, rate_reached
from nanbench.bench.report.margins import headroom_curve
from nanbench.bench.report.plots import COLOURS, Plot, as_svg
from nanbench.bench.report.words import recipe_title

_FAILED, _ALIVE = COLOURS["reported"], COLOURS["fixed"]
_ENDS = {Effect.CURES: "o", Effect.HIDES: "s", Effect.UNDOES: "D"}


def _line(axes: Any, points: Iterable[tuple[Any, float | None]], **style: Any) -> None:
    if finite := [point for point in points if point[1] is not None]:
        axes.plot(*zip(*finite, strict=True), **style)


def _level(axes: Any, value: float, words: str, place: float) -> None:
    axes.axhline(value, color="#555555", linewidth=0.7, linestyle="--")
    axes.annotate(words, (place, value), (0, 3), ("axes fraction", "data"), "offset points", color="#555555")


def _course(loss: Any, bits: Any, family: Family) -> None:
    ramp = family.parent
    for fork in family.forks:
        start = fork.parent.update if fork.parent else 0
        if fork.outcome != "diverged":
            _line(loss, (point for point in fork.held_out_curve if point[0] >= start), color=_ALIVE, linewidth=0.7)
    _line(loss, ramp.held_out_curve, color=_FAILED, linewidth=1.8)
    _line(bits, zip(ramp.curves["update"], headroom_curve(ramp), strict=True), color=_FAILED, linewidth=1.8)
    if span := ramp.span:
        _level(loss, span.at(LEARNED_SHARE), "learned, below this", 0.45)
        loss.set_ylim(0, 1.1 * span.baseline)
    _level(bits, 0, "fp16's limit", 0.02)
    bits.plot(ramp.updates, 0, "X", color=_FAILED, markersize=9)
    loss.set(ylabel="held-out loss", title="The run learns, while its headroom runs out")
    loss.tick_params(labelbottom=False)
    bits.set(ylabel="headroom, bits", xlabel="update" + ", at a rising learning rate" * (rate_reached(ramp) > 1))


def _fates(axes: Any, family: Family) -> None:
    ramp = family.parent
    judged = sorted(family.judged.items(), key=lambda item: (item[1].rank, -item[1].run.updates, item[0]))
    for row, (_, each) in enumerate(judged):
        start, colour = each.run.parent.update if each.run.parent else 0, _ALIVE if each.delay is None else _FAILED
        axes.plot(
            [start, each.run.updates], [row, row], color=colour, marker=_ENDS.get(each.effect, "X"), markevery=[1]
        )
    axes.axvline(ramp.updates, color="#555555", linewidth=0.7, linestyle="--")
    labels = [f"{change.title(ramp.recipe)}: {effect_text([each])}" for change, each in judged]
    axes.set_yticks(range(len(judged)), labels)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(judged) - 0.5, -0.5), xlabel="update", title="Forks from before the NaN")
    axes.spines["left"].set_visible(False)


def _picture(family: Family) -> Figure:
    """In one column, so that a phone can show it."""
    rows = 0.21 * len(family.judged)
    figure = Figure((6.4, height := 4.2 + rows))

    def panel(left: float, bottom: float, tall: float, **options: Any) -> Any:
        return figure.add_axes((left, bottom / height, 0.98 - left, tall / height), **options)

    bits = panel(0.1, rows + 1.4, 1.15)
    _course(panel(0.1, rows + 2.7, 1.15, sharex=bits), bits, family)
    _fates(panel(0.58, 0.5, rows), family)
    return figure


def ramp_plot_name(ramp: Record) -> str:
    return f"ramp-{slug_of(f'{ramp.recipe} {ramp.key}')}.svg"


def ramp_plot(study: Study) -> Plot | None:
    """Of its first failure that counts."""
    if not (study.first.is_ramp and study.counted):
        return None
    family = study.counted[0]
    ramp = family.parent
    legend = (
        f"{recipe_title(ramp.recipe)} in {ramp.emulated * 'emulated '}{ramp.precision} on {ramp.corpus}, at size "
        f"{ramp.size}, with seed {ramp.seed}. The thick line is the ramp, and the thin ones are its forks. "
        "A cross is a NaN."
    )
    return Plot(ramp_plot_name(ramp), legend, as_svg(lambda: _picture(family)))
