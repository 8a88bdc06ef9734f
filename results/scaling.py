"""The scaling experiment's table, picture and CSV file: the fit, the forecast and its test."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from scaling_law import Forecast, Law, Observation, Setting, first_overflow

from nanbench.bench.analysis.grouping import grouped
from nanbench.bench.records import Record
from nanbench.bench.report.captions import data_note
from nanbench.bench.report.formats import csv_table
from nanbench.bench.report.plots import COLOURS, Plot, as_svg, plain_log_scale
from nanbench.bench.report.table import Table
from nanbench.bench.report.words import rate_text
from nanbench.files import read_json

FORECAST_FILE = "forecast.json"
TESTED = {"wider": Setting(3.2e-5, 384, 2), "deeper": Setting(3.2e-5, 128, 4), "slower": Setting(4e-6, 128, 2)}
REPORTERS = Setting(1.6e-8, 768, 12)
REPORTERS_FAILURE = 25_600
_CHANGED_FROM = Setting(3.2e-5, 128, 2)


def role_of(run: Record) -> str:
    """Says whether the run was fitted, which forecast it tests, or what else it changes."""
    if run.precision != "fp16":
        return f"in {run.precision}"
    if run.config["batches"]["enlarge"] > 1:
        return "twice the batch"
    if run.config["optimiser"]["weight_decay"]:
        return "weight decay"
    return next((name for name, setting in TESTED.items() if setting == Setting.of(run)), "fitted")


def _update_text(run: Record) -> str:
    update = first_overflow(run)
    return f"{update:,}" if update else f"none in {run.updates:,}"


class Scaling:
    """The forecasts are read from their file, which was committed before the runs that test them were made."""

    def __init__(self, runs: Sequence[Record], folder: Path) -> None:
        self.runs = sorted(runs, key=lambda run: (Setting.of(run), role_of(run), run.seed))
        self.by_role = grouped(self.runs, role_of)
        self.law = Law.fitted_to(list(map(Observation.of, self.by_role["fitted"])))
        self.stored = read_json(folder / FORECAST_FILE)
        self.forecasts = {
            each["name"]: Forecast(each["update"], each["low"], each["high"]) for each in self.stored["forecasts"]
        }

    @property
    def tests(self) -> list[Record]:
        return [run for name in TESTED for run in self.by_role.get(name, [])]

    @property
    def inside(self) -> int:
        """This is how many of the tests overflowed within their interval."""
        pairs = ((self.forecasts[role_of(run)], first_overflow(run) or 0) for run in self.tests)
        return sum(forecast.low <= update <= forecast.high for forecast, update in pairs)

    def exponent_text(self, name: str) -> str:
        value, low, high = self.stored["exponents"][name]
        return f"{value:.2f} ({low:.2f} to {high:.2f})"

    @property
    def csv(self) -> str:
        return csv_table(list(map(self._csv_line, self.runs)))

    def _csv_line(self, run: Record) -> dict[str, Any]:
        setting = Setting.of(run)
        forecast = self.forecasts.get(role_of(run))
        return {
            "width": setting.width,
            "blocks": setting.blocks,
            "slope": setting.slope,
            "seed": run.seed,
            "first_overflow": first_overflow(run),
            "forecast": forecast and forecast.update,
            "key": run.key,
            "role": role_of(run),
            "ended_at": run.updates,
        }

    @property
    def table(self) -> Table:
        lines = [self._line(name, setting, self.by_role.get(name, [])) for name, setting in TESTED.items()]
        lines.append([*self._line("the reporter's", REPORTERS, [])[:-1], f"{REPORTERS_FAILURE:,}, as reported"])
        unchanged = [run for run in self.by_role["fitted"] if Setting.of(run) == _CHANGED_FROM]
        lines.append(self._line("fitted", _CHANGED_FROM, unchanged))
        for role in sorted(self.by_role.keys() - {"fitted", *TESTED}):
            lines.append(self._line(role, _CHANGED_FROM, self.by_role[role]))
        header = ["run", "slope", "width", "blocks", "forecast", "first overflow, by seed"]
        return Table("Scaling", header, lines, f"A forecast has a 95% interval for one run. {data_note(self.runs)}")

    def _line(self, name: str, setting: Setting, runs: Sequence[Record]) -> list[str]:
        forecast = self.forecasts.get(name)
        foretold = "{:,} ({:,} to {:,})".format(*forecast) if forecast else ""
        slope = rate_text(setting.slope)
        return [name, slope, str(setting.width), str(setting.blocks), foretold, "; ".join(map(_update_text, runs))]

    @property
    def plot(self) -> Plot:
        legend = "The first overflow, against what the law gives. A bar is a forecast's interval."
        return Plot("scaling.svg", legend, as_svg(partial(_figure, self)))


def _figure(scaling: Scaling) -> Figure:
    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    for role, runs in scaling.by_role.items():
        if role == "fitted" or role in TESTED:
            _draw_runs(axes, scaling.law, runs, COLOURS["fp32" if role == "fitted" else "fixed"])
    for name, forecast in scaling.forecasts.items():
        colour = COLOURS["fixed" if name in TESTED else "reported"]
        axes.plot([forecast.update] * 2, [forecast.low, forecast.high], color=colour, linewidth=1)
        side = "right" if name == "wider" else "center"  # which lies beside "deeper"
        top = (forecast.update, forecast.high)
        axes.annotate(name, top, (0, 4), textcoords="offset points", ha=side, color=colour)
    axes.plot(
        scaling.forecasts["the reporter's"].update, REPORTERS_FAILURE, "*", color=COLOURS["reported"], markersize=11
    )
    plain_log_scale(axes.xaxis)
    plain_log_scale(axes.yaxis)
    axes.axline((1000, 1000), (2000, 2000), color="black", linewidth=0.6, linestyle=":")
    axes.margins(0.1)
    axes.set(xlabel="update that the law gives", ylabel="update of the first overflow")
    key = ["grey: fitted runs", "blue: held-out runs"]
    if not all(first_overflow(run) for run in [*scaling.by_role["fitted"], *scaling.tests]):
        key.append("▲ a lower bound")
    axes.text(0.02, 0.97, "\n".join(key), transform=axes.transAxes, va="top")
    return figure


def _draw_runs(axes: Any, law: Law, runs: Sequence[Record], colour: str) -> None:
    for seen in map(Observation.of, runs):
        mark = "^" if seen.is_lower_bound else "o"
        axes.plot(law.forecast(seen.setting).update, seen.update, mark, color=colour, markersize=3.5, alpha=0.8)
