import json
from pathlib import Path

import pytest

RECORDS = Path(__file__).parents[3] / "results/records"


@pytest.fixture
def report(cli, tmp_path):
    """Each argument is the changes to one published record."""
    published = (json.loads(path.read_text()) for path in sorted(RECORDS.glob("*/grid/avec_ao/fixed-fp32-x1-seed0-*")))
    base = next(record for record in published if not record["overrides"])
    base.pop("gpu", None)
    base |= {
        "scores": [{"split": "test", "subset": None, "condition": "clean", "reading": "beam", "tally": [[1, 5, 8]]}]
    }

    def run(*changes, fails=False):
        (tmp_path / "records").mkdir(exist_ok=True)
        for number, change in enumerate(changes):
            (tmp_path / f"records/{number}.json").write_text(
                change if isinstance(change, str) else json.dumps(base | change)
            )
        printed = cli("report", tmp_path / "records", "--out", tmp_path, fails=fails)
        return printed if fails else {path.name: path.read_text() for path in tmp_path.glob("*.*")}

    return run
