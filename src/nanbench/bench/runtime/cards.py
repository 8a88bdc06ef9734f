"""Sharing a machine's GPUs among runs. A card's memory is dealt out in slots, and each slot is a file lock."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

_SLOT_MB = 1000
_SECONDS_BETWEEN_TRIES = 0.5


class Card(NamedTuple):
    """A card goes by its UUID, as a scheduler may call each job's card 0."""

    uuid: str
    memory_mb: float

    @property
    def slots(self) -> int:
        return max(1, int(self.memory_mb // _SLOT_MB))


@contextmanager
def gpu_share(memory_mb: int) -> Iterator[None]:
    """Waits for a card with so much memory that no other run holds, and makes it current. Zero is a whole card."""
    if not torch.cuda.is_available():
        yield
        return
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = [Card(str(each.uuid), each.total_memory / 1e6) for each in properties]
    with room_on(cards, memory_mb, Path(tempfile.gettempdir(), f"nanbench-gpus-{os.getuid()}")) as index:
        torch.cuda.set_device(index)
        yield


@contextmanager
def room_on(cards: Sequence[Card], memory_mb: int, folder: Path) -> Iterator[int]:
    """Holds slots on the emptiest card that has enough, and yields its index. A killed process lets go of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        index = _take_slots(cards, memory_mb, folder, held)
        if index is None:
            print("nanbench: waiting for room on a GPU", file=sys.stderr)
        while index is None:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            index = _take_slots(cards, memory_mb, folder, held)
        yield index


def _take_slots(cards: Sequence[Card], memory_mb: int, folder: Path, held: ExitStack) -> int | None:
    with FileLock(folder / "dealing.lock"):  # so that two runs never hold half of what each needs
        free = [_free_slots(card, folder) for card in cards]
        for index in sorted(range(len(cards)), key=lambda index: -len(free[index])):
            slots = cards[index].slots
            needed = min(slots, math.ceil(memory_mb / _SLOT_MB) or slots)
            if len(free[index]) >= needed:
                for lock in free[index][:needed]:
                    held.enter_context(lock)
                return index
    return None


def _free_slots(card: Card, folder: Path) -> list[FileLock]:
    free = []
    for slot in range(card.slots):
        lock = FileLock(folder / f"{card.uuid}-{slot}.lock", timeout=0)
        with suppress(Timeout), lock:
            free.append(lock)
    return free
