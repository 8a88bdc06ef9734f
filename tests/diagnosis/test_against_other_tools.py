from collections import Counter

import pytest


@pytest.mark.libraries
def test_we_name_more_culprits_than_either_tool_with_no_false_alarm():
    from diagnosis_tools import TOOLS, verdicts

    table = verdicts()
    ours, *others = (Counter(row[tool] for row in table.values()) for tool in TOOLS)
    assert set(ours) == {"right", "quiet"}
    assert all(0 < theirs["right"] < ours["right"] for theirs in others)
