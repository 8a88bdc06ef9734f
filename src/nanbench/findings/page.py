"""report.html: a watched run's verdict, findings and curves. It needs no other file."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from nanbench.files import read_text, write_text
from nanbench.findings.finding import Finding
from nanbench.findings.ledger import Findings
from nanbench.findings.verdict import Verdict

PAGE_FILE = "report.html"
Curves = Mapping[str, Sequence[tuple[int, float]]]  # by "chart/line", its points by update
_TEMPLATES = Path(__file__).with_name("templates")


def is_our_page(path: Path) -> bool:
    return path.is_file() and b"<title>nanbench watch</title>" in path.read_bytes()


def drawn_points(points: Iterable[tuple[int, float | None]]) -> list[tuple[int, float]]:
    """Returns the finite ones, with four digits. A whole number, such as a loss scale, keeps all of its own."""
    drawn = []
    for update, value in points:
        if value is not None and math.isfinite(value):
            drawn.append((update, int(value) if value % 1 == 0 else float(f"{value:.4g}")))
    return drawn


def write_page(path: Path, findings: Findings, curves: Curves) -> None:
    data = {
        "verdict": findings.verdict and _verdict_view(findings.verdict),
        "notes": findings.remarks,
        "findings": list(map(_finding_view, findings.findings)),
        "curves": {name: drawn_points(points) for name, points in curves.items()},
    }
    page = Template(read_text(_TEMPLATES / "watch.html")).substitute(
        style=read_text(_TEMPLATES / "page.css"),
        charts=read_text(_TEMPLATES / "charts.js"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    write_text(path, page)


def _verdict_view(verdict: Verdict) -> dict[str, Any]:
    return {"heading": f"Verdict: {verdict.heading}.", "facts": verdict.facts}


def _finding_view(finding: Finding) -> dict[str, Any]:
    diagnosis = finding.shown_diagnosis
    changes = []
    if diagnosis.change:
        about, lines = diagnosis.change
        changes.append({"about": about, "code": "\n".join(lines)})
    if finding.mended:
        about, _, code = finding.mended.partition("\n")
        changes.append({"about": f"--mend: {about}", "code": code})
    rank = "" if finding.rank is None else f", rank {finding.rank}"
    word = "NaN" if finding.kind == "nonfinite" else "warning"
    return {
        "step": finding.step,
        "isFailure": finding.is_failure,
        "mark": f"{word} at update {finding.step:,}",
        "heading": f"Update {finding.step:,}{rank}, in {diagnosis.precision}: {finding.heading}.",
        "facts": diagnosis.facts(finding.samples, finding.model),
        "changes": changes,
    }
