"""report.html: a watched run's curves, with its findings marked. It needs no other file."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from nanbench.files import read_text, write_text
from nanbench.findings.ledger import RECOVERY, Findings

PAGE_FILE = "report.html"
Curves = Mapping[str, Sequence[tuple[int, float]]]  # by "chart/line", its points by update


def is_our_page(path: Path) -> bool:
    return path.is_file() and b"<title>nanbench watch</title>" in path.read_bytes()


def write_page(path: Path, findings: Findings, curves: Curves) -> None:
    data = {
        "curves": {
            name: [(step, float(f"{value:.4g}")) for step, value in points if math.isfinite(value)]
            for name, points in curves.items()
        },
        "verdict": findings.verdict and str(findings.verdict),
        "findings": [{"step": each.step, "kind": each.kind, "text": str(each)} for each in findings.findings],
        "notes": [*findings.notes, *([] if findings.recovered is None else [RECOVERY[findings.recovered]])],
    }
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    write_text(path, read_text(Path(__file__).with_name("page.html")).replace("DATA", text, 1))
