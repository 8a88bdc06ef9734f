"""Which runs can be forks of a run, and where they start and end."""

from dataclasses import replace

from nanbench.bench.config.recipes import find_variant
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.records import Parent, Record
from nanbench.errors import InputError

_UPDATES_BEFORE_FAILURE = 200


def require_same_weights(spec: RunSpec, parent: RunSpec | Record, where: object) -> None:
    if spec.size != parent.size:
        raise InputError(f"{where}: its size is {parent.size}, so {spec.size} cannot fork from it.")
    for name in (spec.variant, parent.variant) if spec.variant != parent.variant else ():
        variant = find_variant(spec.recipe, name)
        if variant and variant.changes == "model":
            raise InputError(
                f'{where}: "{name}" changes what the weights mean, so "{spec.variant}" cannot fork from '
                f'"{parent.variant}". Train it from the start.'
            )


def fork_at(spec: RunSpec, parent: Record) -> RunSpec:
    """Starts the fork from a check well before the parent's failure.

    Without a failure, it starts from the last check that leaves it an update to take.
    """
    end = min(parent.updates, spec.config.last_update - 1)
    if parent.ended_in_nan:
        end = min(end, parent.updates - _UPDATES_BEFORE_FAILURE)
    start = max((update for update, _ in parent.held_out_curve if update <= end), default=0)
    return replace(spec, parent=Parent(key=parent.key, update=start))
