"""The report as one HTML file that needs nothing else, with a view of each run."""

import base64
from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nanbench.bench.analysis.grouping import Row
from nanbench.bench.analysis.margins import headroom_curve, tightest
from nanbench.bench.analysis.outcomes import RULE, outcome_of, wer_of
from nanbench.bench.records import Record
from nanbench.bench.report.chapters import Report
from nanbench.bench.report.words import origins, row_text

_CURVES = ("loss", "loss_scale", "gradient_norm", "attention_score")


def _rounded(points: Iterable[tuple[float | None, float | None]]) -> list[tuple[int, float]]:
    return [(int(update or 0), float(f"{value:.3g}")) for update, value in points if value is not None]


def _view(run: Record, row: Row) -> dict[str, Any]:
    wer, cause = wer_of(run), run.diagnosis
    facts = {
        "quoted": run.is_quoted and "from nanbench's published results; it was not trained here",
        "why": run.reason,
        "forked": run.parent and f"at update {run.parent.update} of {run.parent.key}",
        "first appears in": origins([run]),
        "diagnosis": cause and cause.explanation,
        "made that step finite": cause and "; ".join(cause.remedies),
        "nearest to fp16's limit": str(tightest(run) or ""),
        "run": f"{run.key}; {run.size}; {run.hardware}{', emulated' if run.emulated else ''}; protocol {run.protocol}",
    }
    updates = run.curves.get("update", [])
    curves = {
        "held-out loss": run.held_out_curve,
        **{name.replace("_", " "): zip(updates, run.curves.get(name, []), strict=False) for name in _CURVES},
        "headroom, bits": zip(updates, headroom_curve(run), strict=False),
    }
    axes = [run.corpus, run.recipe, row_text(row), *["fork"] * bool(run.parent), run.variant, run.precision]
    ending = [f"seed {run.seed}", f"{run.updates} updates", *([] if wer is None else [f"WER {wer:.1f}%"])]
    return {
        "key": run.key,
        "parent": run.parent and run.parent.key,
        "row": [*axes, *ending, outcome_of(run)],
        "facts": {name: text for name, text in facts.items() if text},
        "curves": {name: _rounded(points) for name, points in curves.items()},
    }


def web_page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["svg_address"] = lambda svg: (
        "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    views = {id(run): _view(run, row) for part in report.sections for row in part.rows for run in row.runs}
    return templates.get_template("report.html").render(chapters=report.shown, runs=list(views.values()), rule=RULE)
