"""Which cells can be forks of a run, and where they start and end."""

from dataclasses import replace

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.recipes import find_variant
from nanbench.bench.records import Parent, Record
from nanbench.errors import InputError

_UPDATES_BEFORE_FAILURE = 200


def require_same_weights(cell: Cell, parent: Cell | Record, where: object) -> None:
    if cell.size != parent.size:
        raise InputError(f"{where}: its size is {parent.size}, so {cell.size} cannot fork from it.")
    for name in (cell.variant, parent.variant) if cell.variant != parent.variant else ():
        variant = find_variant(cell.recipe, name)
        if variant and variant.changes == "model":
            raise InputError(
                f'{where}: "{name}" changes what the weights mean, so "{cell.variant}" cannot fork from '
                f'"{parent.variant}". Train it from the start.'
            )


def fork_at(cell: Cell, parent: Record) -> Cell:
    """From a check well before the parent's failure. Otherwise from its end, or for the same budget its last check."""
    end = min(parent.updates, cell.config.last_update - 1)
    if parent.outcome == "diverged":
        end = min(end, parent.updates - _UPDATES_BEFORE_FAILURE)
    start = max((update for update, _ in parent.held_out_curve if update <= end), default=0)
    return replace(cell, parent=Parent(key=parent.key, update=start))
