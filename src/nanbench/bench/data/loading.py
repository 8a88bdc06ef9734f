"""Making a run's batches ahead of it, in other processes."""

from collections.abc import Iterator, Sequence
from itertools import count

import torch
from torch.utils.data import DataLoader, Dataset

from nanbench.bench.data.batching import TrainingBatches
from nanbench.bench.models.system import Batch

GPU_WORKERS = 3


def default_workers(device: torch.device) -> int:
    """On a CPU they would only take cores from the model."""
    return GPU_WORKERS if device.type == "cuda" else 0


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


class _Numbered(Dataset[Batch]):
    """This lets a DataLoader ask for batches by their numbers."""

    def __init__(self, batches: TrainingBatches, progress: float) -> None:
        self._batches = batches
        self._progress = progress

    def __getitem__(self, number: int) -> Batch:
        return self._batches.batch(number, self._progress)


class Loader:
    """A batch is a pure function of its number, so any count of workers gives the same run."""

    def __init__(
        self, batches: TrainingBatches, places: Sequence[int], of: int, device: torch.device, workers: int
    ) -> None:
        """Each attempt has `of` batches, and this rank takes those at `places`."""
        self._batches = batches
        self._places = places
        self._of = of
        self._device = device
        self._workers = workers
        self._expected: tuple[int, bool] | None = None
        self._ahead: Iterator[Batch] = iter(())

    def draw(self, attempt: int, progress: float) -> list[Batch]:
        """The batches are still on the host, and pinned if the run is on a GPU."""
        joined = self._batches.is_joined(progress)
        if self._places and self._expected != (attempt, joined):
            numbers = (later * self._of + place for later in count(attempt) for place in self._places)
            loader = DataLoader(
                _Numbered(self._batches, progress),
                batch_size=None,
                sampler=numbers,
                num_workers=self._workers,
                pin_memory=self._device.type == "cuda",
                multiprocessing_context="fork" if self._workers else None,  # the corpus is mapped, and not pickled
                generator=torch.Generator(),  # or it would draw from the run's own
            )
            self._ahead = iter(loader)
        self._expected = attempt + 1, joined
        return [next(self._ahead) for _ in self._places]

    def close(self) -> None:
        """The workers end with their iterator."""
        self._expected = None
        self._ahead = iter(())
