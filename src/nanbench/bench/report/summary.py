"""What a terminal shows of a report: how each cell ended."""

import textwrap
from collections.abc import Sequence
from statistics import median

from nanbench.bench.analysis.grouping import Row, Section, grouped
from nanbench.bench.analysis.outcomes import Outcome, outcomes
from nanbench.bench.analysis.statistics import wers
from nanbench.bench.analysis.sweeps import hard_stress
from nanbench.bench.config.protocol import BF16_TRUE, EVERY_PRECISION, PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.captions import caption, hardware_note
from nanbench.bench.report.formats import markdown_blocks, plain_table
from nanbench.bench.report.tables import entry, row_labels

_WIDTH = 100


def _ending(runs: Sequence[Record]) -> str:
    counts = outcomes(runs)
    if counts[Outcome.NAN]:
        return f"NaN {counts[Outcome.NAN]}/{len(runs)}"
    word = f"collapsed {counts[Outcome.COLLAPSED]}/{len(runs)}" if counts[Outcome.COLLAPSED] else "trained"
    found = wers(runs)
    return f"{word}, WER {median(found):.1f}%" if found else word


def _endings(rows: list[Row]) -> str:
    header, labels = row_labels(rows)
    has_bf16_true = any(arm.precision == BF16_TRUE for row in rows for arm in row.cells)
    precisions = EVERY_PRECISION if has_bf16_true else PRECISIONS
    lines = []
    for row in rows:
        for variant in dict.fromkeys(arm.variant for arm in row.cells):
            endings = [entry(row.at(variant, name), _ending).text for name in precisions]
            lines.append([row.workload.recipe, *labels(row)[1:], variant, *endings])
    return plain_table([["recipe", *header[1:], "variant", *precisions], *lines])


def section_summary(section: Section) -> str:
    blocks = []
    if section.rows:
        source = f"{caption('', section.rows)} {hardware_note(section.runs, section.protocol)}"
        blocks += [_endings(section.rows), textwrap.fill(source.strip(), _WIDTH) + "\n"]
    peaks = {
        recipe: hard_stress(runs) for recipe, runs in sorted(grouped(section.sweep, lambda run: run.recipe).items())
    }
    found = (
        f"{recipe}: the sweep finds {f'×{peak:g} to be hard' if peak else 'no hard workload'}.\n"
        for recipe, peak in peaks.items()
    )
    return markdown_blocks(*blocks, "".join(found))
