"""The report as one HTML file that needs nothing else, with a view of each run."""

import base64
import json
from importlib.resources import files
from typing import Any

from markdown_it import MarkdownIt

from nanbench.bench.records import Record
from nanbench.bench.report.grouping import Section
from nanbench.bench.report.margins import headroom_curve, tightest
from nanbench.bench.report.plots import Plot
from nanbench.bench.report.statistics import errors_of


def _rounded(values: list[float | None]) -> list[float | None]:
    return [value if value is None else float(f"{value:.3g}") for value in values]


def _view(run: Record, overrides: str) -> dict[str, Any]:
    errors, cause = errors_of(run), run.diagnosis
    facts = {
        "why": run.reason,
        "born in": cause and cause.phase and f"{cause.op or cause.phase} in {cause.module or 'the top level'}",
        "diagnosis": cause and cause.explanation,
        "made that step finite": cause and "; ".join(cause.remedies),
        "WER": errors and f"{errors.wer:.1f}% of {errors.words} words" + ("" if run.is_full else ", short or stressed"),
        "nearest to fp16's limit": str(tightest(run.peaks) or ""),
        "settings": overrides,
        "run": f"{run.key}; {run.size}; {run.hardware}{', emulated' if run.emulated else ''}; protocol {run.protocol}",
    }
    curves = {name.replace("_", " "): run.curves.get(name, []) for name in ("loss", "loss_scale", "gradient_norm")}
    axes = [run.corpus, run.recipe, run.variant, run.precision, f"×{run.stress:g}", f"seed {run.seed}"]
    return {
        "row": [*axes, f"{run.updates} of {run.budget}", run.outcome],
        "facts": {name: text for name, text in facts.items() if text},
        "updates": [int(update or 0) for update in run.curves.get("update", [])],
        "curves": {
            name: _rounded(values) for name, values in (curves | {"headroom, bits": headroom_curve(run)}).items()
        },
    }


def web_page(markdown: str, plots: list[Plot], folder: str, parts: list[Section]) -> str:
    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)
    for plot in plots:
        address = "data:image/svg+xml;base64," + base64.b64encode(plot.svg.encode()).decode()
        body = body.replace(f'src="{folder}{plot.name}"', f'src="{address}"')
    views = [
        _view(run, row.overrides) for part in parts for row in part.rows for runs in row.runs.values() for run in runs
    ]
    # A line for each run keeps a diff small. With "<" escaped, no text can end the script that holds it.
    runs = ",\n".join(json.dumps(view, separators=(",", ":")) for view in views).replace("<", "\\u003c")
    start, middle, end = files(__package__).joinpath("page.html").read_text("utf-8").split("<!-- fill -->")
    return f"{start}{body}{middle}[{runs}]{end}"
