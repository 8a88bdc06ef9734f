"""Print where and why a saved incident went non-finite, and what cures it."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.diagnosis.findings import Diagnosis, read_incident
from nanbench.files import read_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "incident", type=Path, metavar="INCIDENT", help="its folder, or a diverged cell's folder or record"
    )
    parser.add_argument("--json", action="store_true")


def run(options: Namespace) -> None:
    path = options.incident
    # A published record carries its diagnosis, and has no incident beside it.
    about = read_json(path) if path.suffix == ".json" and path.is_file() else {}
    if not about.get("diagnosis"):
        path, about = read_incident(path)
    stored = about.get("diagnosis")
    if options.json:
        print(json.dumps(stored, indent=1))
    elif stored:
        print(Diagnosis.from_dict(stored, path))
    else:
        print(
            f"At step {about.get('step')} a non-finite value reached the {about.get('spoilt')} "
            f"in {about.get('precision')}.\n"
            "Finding its birth needs your model's code:\n\n"
            f"    print(nanbench.replay({str(path)!r}, model, loss_fn))"
        )
