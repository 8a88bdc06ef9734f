"""Labelling a split in pieces, each kept on disk, so that a killed job loses minutes and not hours."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanbench.bench.progress import progress
from nanbench.tensor_files import load, save

CLIPS_IN_A_PIECE = 2000


def flattened(rows: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    flat = np.concatenate([np.zeros(0, np.int16), *rows]).astype(np.int16)
    return torch.from_numpy(flat), torch.tensor([len(row) for row in rows], dtype=torch.int64)


def unflattened(flat: Tensor, lengths: Tensor) -> list[np.ndarray]:
    return np.split(flat.numpy(), lengths.cumsum(0).tolist())[:-1]


@dataclass(frozen=True)
class Pieces:
    """This is the folder in which the finished pieces wait."""

    folder: Path
    key: str

    def labels(self, split: str, clips: int, label: Callable[[Sequence[int]], list[np.ndarray]]) -> list[np.ndarray]:
        rows: list[np.ndarray] = []
        with progress(f"labels of {split}", clips, silent=clips <= CLIPS_IN_A_PIECE) as show:
            for indices in batched(range(clips), CLIPS_IN_A_PIECE):
                path = self.folder / f"piece-{self.key}-{split}-{indices[0]}.pt"
                if not path.exists():
                    save({"labels": flattened(label(indices))}, path)
                rows += unflattened(*load(path)["labels"])
                show(len(rows), "clips")
        return rows

    def remove(self) -> None:
        for path in self.folder.glob("piece-*.pt"):
            path.unlink()
        with suppress(OSError):
            self.folder.rmdir()
