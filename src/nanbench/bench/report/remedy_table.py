"""The ranking of remedies, as a table for each workload."""

from collections.abc import Iterator, Sequence

from nanbench.bench.analysis.grouping import Section
from nanbench.bench.analysis.outcomes import Outcome, outcomes
from nanbench.bench.analysis.ranking import Cost, Ranking, Trial, rankings
from nanbench.bench.analysis.speed import Speed
from nanbench.bench.analysis.statistics import Difference
from nanbench.bench.report.captions import marks
from nanbench.bench.report.table import Entry, Table
from nanbench.bench.report.tables import wer_text
from nanbench.bench.report.words import (
    difference_text,
    recipe_title,
    row_text,
    settings_text,
    variant_changes,
    variant_title,
)

_HEADER = ["remedy", "changes", "NaN", "collapsed", "trained", "WER, %", "against fixed", "largest score", "time"]
_LEGEND = (
    "In fp16 unless another precision is named. Ranked by runs that trained, then by NaNs, then by median WER; "
    'neighbours may differ by chance. "Changes" is what a remedy alters besides rounding.'
)
_COLUMN_LEGENDS = {
    "against fixed": '"Against fixed" is the paired difference in WER, with its 95% interval, if it passes '
    "Holm's correction.",
    "time": '"Time" is that of a whole run, as a multiple of reported, on a device with half arithmetic.',
}


def trial_title(trial: Trial) -> str:
    recipe = trial.row.workload.recipe
    (variant, precision) = trial.arm
    name = variant_title(recipe, variant)
    if variant == "fixed" and name != variant:
        name = f"fixed: {name}"
    words = [name]
    if precision != "fp16":
        words.append(f"in {precision}")
    if trial.added:
        words.append(f"with {settings_text(recipe, trial.added)}")
    if trial.row.repeat > 1:
        words.append(f"again ({trial.row.repeat})")
    return ", ".join(words) + marks(trial.runs)


def _line(trial: Trial, difference: Difference | None, cost: Cost | None) -> list[Entry | str]:
    counts = outcomes(trial.runs)
    score = max(run.peaks.get("attention_score", 0) for run in trial.runs)
    return [
        trial_title(trial),
        variant_changes(trial.row.workload.recipe, trial.arm.variant),
        *(str(counts[outcome]) for outcome in Outcome),
        Entry(wer_text(trial.runs), trial.runs),
        difference_text(difference) if difference else "",
        f"{score:,.0f}" if score else "",
        str(cost.time) if cost else "",
    ]


def remedy_table(ranking: Ranking, section: Section, speeds: Sequence[Speed]) -> Table:
    title = f"Remedies: {recipe_title(ranking.workload.recipe)}, {row_text(ranking.plain)}"
    rows = list(dict.fromkeys(trial.row for trial in ranking.trials))
    differences = ranking.against_the_fix()
    costs = [ranking.cost(trial, speeds) for trial in ranking.trials]
    lines = [_line(trial, differences.get(place), costs[place]) for place, trial in enumerate(ranking.trials)]
    filled = [place for place in range(len(_HEADER)) if any(line[place] for line in lines)]
    header = [_HEADER[place] for place in filled]
    lines = [[line[place] for place in filled] for line in lines]
    sentences = [_LEGEND, *(words for name, words in _COLUMN_LEGENDS.items() if name in header)]
    machines = sorted({cost.hardware for cost in costs if cost})
    if machines:
        sentences.append(f"Timed on: {'; '.join(machines)}.")
    return Table.of_rows(title, header, lines, " ".join(sentences), rows, section)


def remedy_tables(section: Section, speeds: Sequence[Speed]) -> Iterator[Table]:
    return (remedy_table(ranking, section, speeds) for ranking in rankings(section.rows))
