from collections import Counter

from diagnosis_tools import TOOLS, verdicts


def test_we_name_more_culprits_than_either_tool_with_no_false_alarm():
    table = verdicts()
    ours, *others = (Counter(row[tool] for row in table.values()) for tool in TOOLS)
    assert set(ours) == {"right", "quiet"}
    assert all(0 < theirs["right"] < ours["right"] for theirs in others)
