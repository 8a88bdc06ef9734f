"""The report as one HTML file that needs nothing else, with a view of each run."""

import base64
import json
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from markdown_it import MarkdownIt

from nanbench.bench.records import Record
from nanbench.bench.report.grouping import Section
from nanbench.bench.report.margins import headroom_curve, tightest
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.statistics import errors_of

_CURVES = ("loss", "loss_scale", "gradient_norm")


def _rounded(points: Iterable[tuple[float | None, float | None]]) -> list[tuple[int, float]]:
    return [(int(update or 0), float(f"{value:.3g}")) for update, value in points if value is not None]


def _view(run: Record, overrides: str) -> dict[str, Any]:
    errors, cause = errors_of(run), run.diagnosis
    facts = {
        "why": run.reason,
        "learned": "yes" if run.has_learned else "no",
        "forked": run.parent and f"at update {run.parent.update} of {run.parent.key}",
        "born in": cause and cause.phase and f"{cause.op or cause.phase} in {cause.module or 'the top level'}",
        "diagnosis": cause and cause.explanation,
        "made that step finite": cause and "; ".join(cause.remedies),
        "WER": errors and f"{errors.wer:.1f}% of {errors.words} words" + ("" if run.is_full else ", short or stressed"),
        "nearest to fp16's limit": str(tightest(run) or ""),
        "settings": overrides,
        "run": f"{run.key}; {run.size}; {run.hardware}{', emulated' if run.emulated else ''}; protocol {run.protocol}",
    }
    updates = run.curves.get("update", [])
    curves = {
        "held-out loss": run.held_out_curve,
        **{name.replace("_", " "): zip(updates, run.curves.get(name, []), strict=False) for name in _CURVES},
        "headroom, bits": zip(updates, headroom_curve(run), strict=False),
    }
    kind = ["fork"] if run.parent else ["ramp"] * run.is_ramp
    axes = [run.corpus, run.recipe, *kind, run.variant, run.precision, f"×{run.stress:g}", f"seed {run.seed}"]
    return {
        "key": run.key,
        "parent": run.parent and run.parent.key,
        "row": [*axes, f"{run.updates} of {run.budget}", run.outcome],
        "facts": {name: text for name, text in facts.items() if text},
        "curves": {name: _rounded(points) for name, points in curves.items()},
    }


def web_page(markdown: str, plots: list[Plot], folder: str, parts: list[Section]) -> str:
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)
    for plot in plots:
        address = "data:image/svg+xml;base64," + base64.b64encode(plot.svg.encode()).decode()
        body = body.replace(f'src="{folder}{plot.name}"', f'src="{address}"')
    rows = [row for part in parts for row in part.rows]
    views = (_view(run, row.overrides) for row in rows for runs in row.runs.values() for run in runs)
    texts = dict.fromkeys(json.dumps(view, separators=(",", ":")) for view in views)  # a run may stand in two sections
    runs = ",\n".join(texts).replace("<", "\\u003c")  # so that no text can end the script that holds it
    start, middle, end = files(__package__).joinpath("page.html").read_text("utf-8").split("<!-- fill -->")
    return f"{start}{body}{middle}[{runs}]{end}"
