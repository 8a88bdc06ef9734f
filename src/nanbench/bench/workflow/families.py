"""A suite's runs, each with its forks, and with any published records that stand in for them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanbench.bench.config.protocol import BASELINES
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.config.suites import Group, Suite
from nanbench.bench.workflow.quoting import Quotes


class Family(NamedTuple):
    """This is a run with its forks. They are quoted together, or trained together."""

    group: Group
    spec: RunSpec
    forks: list[RunSpec]
    quoted: list[str]
    is_trial: bool  # of the user's own remedy


def families_of(suite: Suite, path: Path, trials: list[Group], quotes: Quotes) -> Iterator[Family]:
    """Leaves out a run that is the same computation as an earlier one, whose record will stand for both."""
    computations: set[tuple[str, str]] = set()
    for group, spec in suite.specs(path):
        forks = group.forks_of(spec, path)
        is_trial = group in trials
        if spec.variant in BASELINES and not forks and not is_trial:
            if (group.corpus, spec.computation) in computations:
                continue
            computations.add((group.corpus, spec.computation))
        yield Family(group, spec, forks, quotes.family(group.corpus, spec, forks), is_trial)
