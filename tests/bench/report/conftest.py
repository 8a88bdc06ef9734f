import csv
import json

import pytest
from made_up_records import BASE


@pytest.fixture
def report(cli, tmp_path):
    """Each argument is the changes to one record, or a whole file's text. Returns the report's files by name."""

    def run(*changes, fails=False):
        (tmp_path / "records").mkdir(exist_ok=True)
        for number, change in enumerate(changes):
            (tmp_path / f"records/{number}.json").write_text(
                change if isinstance(change, str) else json.dumps(BASE | change)
            )
        printed = cli("report", tmp_path / "records", "--out", tmp_path, fails=fails)
        return printed if fails else {path.name: path.read_text() for path in tmp_path.glob("*.*")}

    return run


@pytest.fixture
def lines(report):
    """The lines of one of the report's CSV files."""
    return lambda name, *changes: list(csv.DictReader(report(*changes).get(f"{name}.csv", "").splitlines()))
