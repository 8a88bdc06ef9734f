"""What a terminal shows of a report: each cell's outcome, and the verdicts on forks."""

import textwrap
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from nanbench.bench.records import Record
from nanbench.bench.report.families import studies
from nanbench.bench.report.family_tables import verdict_sentence
from nanbench.bench.report.formats import markdown_blocks, plain_table
from nanbench.bench.report.grouping import Section, grouped
from nanbench.bench.report.statistics import comparable_errors
from nanbench.bench.report.tables import with_header

_WIDTH = 100
_USELESS_WER = 50  # a CTC head may have learned while its decoder has not


def _outcome(runs: list[Record]) -> str:
    if diverged := sum(run.outcome == "diverged" for run in runs):
        return f"DIVERGED {diverged}/{len(runs)}"
    if stalled := sum(run.outcome == "stalled" for run in runs):
        return f"stalled {stalled}/{len(runs)}"
    wers = [errors.wer or 0 for errors in comparable_errors(runs)[1]]
    word = "finite" if max(wers, default=0) > _USELESS_WER else "ok"
    word = word if all(run.has_learned for run in runs) else "not learned"
    return f"{word}, WER {fmean(wers):.1f}%" if wers else word


def _outcomes(section: Section) -> list[dict[str, Any]]:
    """A healthy run's forks into other precisions stand in its line. The overrides would not fit a terminal."""
    lines: list[dict[str, Any]] = []
    for row in section.rows:
        first, last = row.first, lines[-1] if lines else {}
        note = "reshuffled" * first.config.get("reshuffled", False)
        labels = row.labelled(note) if first.config.get("ramp") else row.labels | {"variant": first.variant + row.twin}
        outcomes = {name: _outcome(runs) for name, runs in row.runs.items()}
        if first.parent and labels.items() <= last.items() and last.keys().isdisjoint(outcomes):
            last |= outcomes
        else:
            lines.append(labels | outcomes)
    return lines


def _verdicts(section: Section) -> Iterator[str]:
    for sentence, some in grouped(studies(section), verdict_sentence).items():
        firsts = [study.first for study in some]
        names = dict.fromkeys(f"{run.recipe} ({run.variant})" if run.is_ramp else run.recipe for run in firsts)
        yield textwrap.fill(f"{', '.join(names)}: {sentence}.", _WIDTH, subsequent_indent="  ") + "\n"


def section_summary(section: Section) -> str:
    caption, table = textwrap.fill(section.caption, _WIDTH), plain_table(with_header(_outcomes(section)))
    return markdown_blocks(f"{caption}\n", table, "".join(_verdicts(section)))
