"""Pictures as SVG text that is the same on every machine."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Bbox

from nanbench.bench.report.formats import markdown_text

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {"fp32": "#555555", "bf16": "#009e73", "fp16": "#cc79a7", "reported": "#d55e00", "fixed": "#0072b2"}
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
    """This is a picture, with the name of its file. As in a table, the hardware stands apart from the legend."""

    name: str
    legend: str
    svg: str
    hardware: str = ""

    def without_hardware(self) -> Self:
        return replace(self, hardware="")

    @property
    def whole_caption(self) -> str:
        return f"{self.legend} {self.hardware}".strip()

    def image(self, folder: str = "") -> str:
        summary = markdown_text(self.legend.partition(". ")[0])
        return f"![{summary}]({folder}{self.name})\n"

    def markdown(self, folder: str = "") -> str:
        return f"{self.image(folder)}\n{markdown_text(self.whole_caption)}\n"


def plain_log_scale(axis: Any) -> None:
    """The usual labels are mathematical text, which is switched off."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
    axis.set_minor_locator(NullLocator())


def _fix_layout(figure: Figure) -> None:
    """The layout's solver gives other last digits in each process."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position().get_points().round(3)))


def as_svg(draw: Callable[[], Figure]) -> str:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = draw()
        _fix_layout(figure)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
