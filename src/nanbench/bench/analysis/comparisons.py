"""The comparisons within a row: what the fix changes, and what half precision changes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nanbench.bench.analysis.grouping import Arm, Row
from nanbench.bench.analysis.statistics import Difference, paired_difference, with_holms_correction
from nanbench.bench.config.protocol import BASELINES, PRECISIONS

_PAIRS = [
    *((Arm("fixed", precision), Arm("reported", precision)) for precision in PRECISIONS),
    *((Arm(variant, half), Arm(variant, "fp32")) for variant in BASELINES for half in PRECISIONS[1:]),
]


class Comparison(NamedTuple):
    """This is the difference in WER between two cells of one row."""

    row: Row
    arm: Arm
    baseline: Arm
    difference: Difference


def comparisons(rows: Sequence[Row]) -> list[Comparison]:
    """Gives those of one table, corrected together."""
    found = [each for row in rows for each in _within(row)]
    corrected = with_holms_correction({place: each.difference for place, each in enumerate(found)})
    return [each._replace(difference=corrected[place]) for place, each in enumerate(found)]


def _within(row: Row) -> Iterator[Comparison]:
    seen = set()
    for arm, baseline in _PAIRS:
        runs = row.at(*arm)
        others = row.at(*baseline)
        pair = (*map(id, runs), *map(id, others))
        is_new = pair not in seen  # a recipe with no fix has each pair twice
        seen.add(pair)
        if is_new and (difference := paired_difference(runs, others)):
            yield Comparison(row, arm, baseline, difference)
