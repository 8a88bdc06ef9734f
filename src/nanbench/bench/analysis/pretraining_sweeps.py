"""Choosing a recipe's pre-training rate from a sweep. Only fp32's held-out loss has a say."""

from collections.abc import Sequence

from nanbench.bench.analysis.grouping import grouped
from nanbench.bench.analysis.sweeps import deciding_runs
from nanbench.bench.records import Record

_ALLOWED_SHARE = 0.1  # of the way from the best loss to guessing
RULE = (
    "The pretraining workload has the highest rate at which reported, in fp32, ends at most a tenth of the way "
    "from the sweep's best loss to guessing."
)


def rate_of(run: Record) -> float:
    optimiser = run.config["pretraining"]["optimiser"]
    return optimiser["learning_rate"] * optimiser["rate_factor"] * run.stress


def loss_of(run: Record) -> float | None:
    """Returns the held-out loss at the run's end, or None if it ended in NaN."""
    if run.ended_in_nan or run.held_out is None:
        return None
    return run.held_out.loss


def guessing_loss(sweep: Sequence[Record]) -> float | None:
    return min((run.held_out.baseline_loss for run in sweep if run.held_out), default=None)


def chosen_rate(sweep: Sequence[Record]) -> float | None:
    """Gives the highest rate that every seed trains well at, in one recipe's sweep. None if none beats guessing."""
    deciding = deciding_runs(sweep)
    best = min((loss for loss in map(loss_of, deciding) if loss is not None), default=None)
    guessing = guessing_loss(deciding)
    if best is None or guessing is None or best >= guessing:
        return None
    limit = best + _ALLOWED_SHARE * (guessing - best)
    losses = {rate: list(map(loss_of, runs)) for rate, runs in grouped(deciding, rate_of).items()}
    good = (rate for rate, some in losses.items() if all(loss is not None and loss <= limit for loss in some))
    return max(good, default=None)
