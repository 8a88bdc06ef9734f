"""Which cells can be forks of a run, and where they start and end."""

from dataclasses import replace

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.records import Parent, Record
from nanbench.errors import InputError


def require_same_weights(cell: Cell, parent: Cell | Record, where: object) -> None:
    if cell.size != parent.size:
        raise InputError(f"{where}: its size is {parent.size}, so {cell.size} cannot fork from it.")
    variants = find_recipe(cell.recipe)[1].variants
    for name in (cell.variant, parent.variant) if cell.variant != parent.variant else ():
        if name in variants and variants[name].changes == "model":
            raise InputError(
                f'{where}: "{name}" changes what the weights mean, so "{cell.variant}" cannot fork from '
                f'"{parent.variant}". Train it from the start.'
            )


def fork_at(cell: Cell, parent: Record) -> Cell:
    """Around the failure of a ramp. From any other run, its last stretch."""
    config, reach = cell.config, 1
    if parent.outcome == "diverged" and config.ramp:
        reach = config.ramp.window
        config = config.model_copy(update={"stop_at": config.stop_at or parent.updates + reach})
    latest = parent.updates if config.last_update > parent.updates and parent.outcome != "diverged" else None
    before = min(parent.updates, config.last_update) - reach
    start = latest or max((update for update, _ in parent.held_out_curve if update <= before), default=0)
    return replace(cell, config=config, parent=Parent(key=parent.key, update=start))
