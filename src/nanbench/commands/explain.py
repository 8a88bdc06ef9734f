"""Say what a failed run left: an incident or a folder of them, a watch's findings, a training log or a checkpoint."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanbench.errors import InputError
from nanbench.explain.log_report import log_report
from nanbench.explain.logs import read_log
from nanbench.files import read_json
from nanbench.findings.diagnosis import INCIDENT_FILE, Diagnosis, read_incident
from nanbench.findings.ledger import FINDINGS_FILE, Findings

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
Explained = tuple[str, Any]  # in words, and for --json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="also a diverged cell's folder or record")
    parser.add_argument("--json", action="store_true")


def run(options: Namespace) -> None:
    words, data = _explained(options.path)
    print(json.dumps(data, indent=1) if options.json else words)


def _explained(path: Path) -> Explained:
    if not path.exists():
        raise InputError(f"{path}: not found.")
    if (findings := path / FINDINGS_FILE if path.is_dir() else path).name == FINDINGS_FILE and findings.is_file():
        return str(Findings.read(findings)), read_json(findings)
    if path.is_dir():
        inside = sorted(path.glob(f"*/{INCIDENT_FILE}"))
        return _of_incidents(inside) if inside and not (path / "incident").is_dir() else _of_incident(path)
    if path.with_name(INCIDENT_FILE).is_file() and path.name in (INCIDENT_FILE, "step.pt"):
        return _of_incident(path)
    if path.suffix.lower() in _CHECKPOINTS:
        from nanbench.explain.checkpoints import checkpoint_report, inspect_checkpoint

        count, spoilt = inspect_checkpoint(path)
        return checkpoint_report(count, spoilt), {"tensors": count, "spoilt": list(map(asdict, spoilt))}
    if path.suffix == ".json" and path.name != "trainer_state.json":
        # A published record carries its diagnosis, and has no incident beside it.
        stored = read_json(path).get("diagnosis")
        return (str(Diagnosis.from_dict(stored, path)), stored) if stored else _of_incident(path)
    log = read_log(path)
    points = [
        {
            key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in asdict(point).items()
        }
        for point in log.points
    ]
    return log_report(log), {"trainer": log.trainer.name, "points": points, "messages": log.messages}


def _of_incident(path: Path) -> Explained:
    folder, about = read_incident(path)
    if stored := about.get("diagnosis"):
        return str(Diagnosis.from_dict(stored, folder)), stored
    return (
        f"At step {about.get('step')} a non-finite value reached the {about.get('spoilt')} "
        f"in {about.get('precision')}.\n"
        "Finding its birth needs your model's code:\n\n"
        f"    print(nanbench.replay({str(folder)!r}, model, loss_fn))",
        None,
    )


def _of_incidents(paths: list[Path]) -> Explained:
    """The earliest. Within a step, a rank whose loss failed comes before those that were handed its gradients."""

    def order(path: Path) -> tuple[int, bool, bool]:
        about = read_incident(path)[1]
        did_not_repeat = isinstance(stored := about.get("diagnosis"), dict) and not stored.get("phase")
        return (
            step if isinstance(step := about.get("step"), int) else 0,
            did_not_repeat,
            about.get("spoilt") == "gradients",
        )

    first = min(paths, key=order).parent
    words, data = _of_incident(first)
    return f"Of {len(paths)} incident(s), the first cause is in {first}.\n{words}", data
