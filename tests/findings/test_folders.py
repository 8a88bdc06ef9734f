import os

import pytest

from nanbench.findings.folders import claim


@pytest.mark.parametrize("name", ["report.html", "findings.json", "incidents/notes.txt"])
def test_a_users_own_file_stays_where_it_is(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("my own results")
    for _ in range(2):
        claimed = claim(tmp_path)
        os.close(claimed.lock)
    assert path.read_text() == "my own results" and claimed.findings == tmp_path / "run-2/findings.json"
