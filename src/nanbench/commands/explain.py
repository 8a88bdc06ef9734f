"""Say what a failed run left: an incident or a folder of them, a watch's findings, a training log or a checkpoint."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanbench.errors import InputError
from nanbench.explain.checkpoint_files import files_of, is_checkpoint
from nanbench.explain.event_files import event_files
from nanbench.explain.judge import judge
from nanbench.explain.log_report import log_data, log_report
from nanbench.explain.logs import read_log
from nanbench.files import read_json
from nanbench.findings.diagnosis import INCIDENT_FILE, Diagnosis, read_incident
from nanbench.findings.ledger import FINDINGS_FILE, Findings

Explained = tuple[str, Any]  # in words, and for --json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="also a NaN run's folder or record")
    parser.add_argument("--json", action="store_true")


def run(options: Namespace) -> None:
    words, data = _explained(options.path)
    print(json.dumps(data, indent=1) if options.json else words)


def _explained(path: Path) -> Explained:
    if not path.exists():
        raise InputError(f"{path}: not found.")
    if (path / FINDINGS_FILE).is_file():
        return _of_findings(path / FINDINGS_FILE)
    if path.is_dir():
        inside = sorted(path.glob(f"*/{INCIDENT_FILE}"))
        if inside and not (path / "incident").is_dir():
            return _of_incidents(inside)
        is_ours = any((path / name).exists() for name in (INCIDENT_FILE, "incident", "record.json"))
        if not is_ours and event_files(path) and not files_of(path):
            return _of_log(path)
        return _of_incident(path) if is_ours else _of_checkpoint(path)
    if path.with_name(INCIDENT_FILE).is_file() and path.name in (INCIDENT_FILE, "step.pt"):
        return _of_incident(path)
    if is_checkpoint(path):
        return _of_checkpoint(path)
    if path.suffix.lower() == ".json" and _is_ours(path):
        # A published record carries its diagnosis, and has no incident beside it.
        stored = read_json(path)
        if "findings" in stored and "watched" in stored:
            return _of_findings(path)
        diagnosis = stored.get("diagnosis")
        if diagnosis:
            return (str(Diagnosis.from_dict(diagnosis, path)), diagnosis)
        return _of_incident(path)
    return _of_log(path)


def _of_log(path: Path) -> Explained:
    log = read_log(path)
    found = judge(log)
    return log_report(log, found), log_data(log, found)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"format"' in file.read(256).replace(b"\0", b"")


def _of_findings(path: Path) -> Explained:
    others = [
        f"Another run's findings are in {each.parent}." for each in sorted(path.parent.glob(f"*/{FINDINGS_FILE}"))
    ]
    return "\n\n".join([str(Findings.read(path)), *others]), read_json(path)


def _of_checkpoint(path: Path) -> Explained:
    files = files_of(path)
    if not files:
        raise InputError(
            f"{path}: has no findings, incident, checkpoint or event file. To have a log read, name its file."
        )
    from nanbench.explain.checkpoints import checkpoint_report, inspect_checkpoint

    found = inspect_checkpoint(path, files)
    return checkpoint_report(found), asdict(found)


def _of_incident(path: Path) -> Explained:
    folder, about = read_incident(path)
    stored = about.get("diagnosis")
    if stored:
        return str(Diagnosis.from_dict(stored, folder)), stored
    return (
        f"At step {about.get('step')} a non-finite value reached the {about.get('spoilt')} "
        f"in {about.get('precision')}.\n"
        "Finding its origin needs your model's code:\n\n"
        f"    print(nanbench.replay({str(folder)!r}, model, loss_fn))",
        None,
    )


def _of_incidents(paths: list[Path]) -> Explained:
    """Explains the earliest.

    Within a step, a rank whose loss failed comes before those that were handed its gradients.
    """

    def order(path: Path) -> tuple[int, bool, bool]:
        about = read_incident(path)[1]
        stored = about.get("diagnosis")
        did_not_repeat = isinstance(stored, dict) and not stored.get("phase")
        step = about.get("step")
        return (
            step if isinstance(step, int) else 0,
            did_not_repeat,
            about.get("spoilt") == "gradients",
        )

    first = min(paths, key=order).parent
    words, data = _of_incident(first)
    return f"Of {len(paths)} incident(s), the first cause is in {first}.\n{words}", data
