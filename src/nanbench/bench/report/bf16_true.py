"""The table of runs that step their bf16 weights themselves, with the remedies for that."""

from statistics import median

from nanbench.bench.analysis.grouping import Arm, Row, Section
from nanbench.bench.analysis.ranking import Trial
from nanbench.bench.analysis.statistics import Difference, paired_difference, with_holms_correction
from nanbench.bench.config.protocol import BF16_TRUE
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.table import Entry, Table
from nanbench.bench.report.tables import entry, partly_scored, wer_text
from nanbench.bench.report.words import difference_text, rate_text, recipe_title, variant_title

TITLE = "bf16 without master weights"
_PLAIN = Arm("reported", BF16_TRUE)
_HEADER = ["system", "peak rate", "updates", "remedy", "WER, %", "against none", "unchanged", "bytes"]
_LEGEND = (
    'Every run is in bf16-true. The WER is the median and the range. "Against none" is the paired difference in WER, '
    "with its 95% interval, if it passes Holm's correction. "
    '"Unchanged" is the share of the trained bf16 weights that ended as they began. '
    '"Bytes" are for each of them, with its gradient and the optimizer\'s state.'
)


def bf16_true_table(section: Section) -> Table:
    """Each workload's remedies are ranked, best first."""
    trials = [trial for row in section.rows for trial in _ranked_trials(row)]
    differences = {}
    for place, trial in enumerate(trials):
        difference = paired_difference(trial.runs, trial.row.at(*_PLAIN))
        if difference:
            differences[place] = difference
    differences = with_holms_correction(differences)
    lines = [_line(trial, differences.get(place)) for place, trial in enumerate(trials)]
    runs = [run for trial in trials for run in trial.runs]
    legend = " ".join([_LEGEND, *partly_scored(runs), data_note(runs)])
    return Table(TITLE, _HEADER, lines, legend, hardware_note(runs, section.protocol))


def _ranked_trials(row: Row) -> list[Trial]:
    trials = [Trial(row, arm, added={}) for arm in row.cells if arm.precision == BF16_TRUE]
    return sorted(trials, key=lambda trial: trial.rank)


def _line(trial: Trial, difference: Difference | None) -> list[Entry | str]:
    first = trial.runs[0]
    uses = [run.weight_use for run in trial.runs if run.weight_use]
    return [
        recipe_title(first.recipe),
        rate_text(first.peak_rate),
        f"{first.budget:,}",
        "none" if trial.arm == _PLAIN else variant_title(first.recipe, trial.arm.variant),
        entry(trial.runs, wer_text),
        difference_text(difference) if difference else "",
        f"{median(use.unchanged_share for use in uses):.0%}" if uses else "",
        f"{uses[0].bytes_each:.0f}" if uses else "",
    ]
