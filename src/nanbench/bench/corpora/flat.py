"""An export's form of a split, which NumPy alone can read: a file of sound, a file of mouths, and an index."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nanbench.bench.corpora.clip import MOUTH_SIZE, SAMPLES_PER_FRAME, Split
from nanbench.errors import InputError
from nanbench.files import atomic, read_json, require_format, write_json

FORMAT = 1
_SOUND = "sound.int16"
_MOUTHS = "mouths.uint8"


def write_flat(split: Split, folder: Path, *, video: bool) -> None:
    _write_arrays(folder / _SOUND, (split.sound(index).astype("<i2") for index in range(len(split))))
    _write_arrays(folder / _MOUTHS, map(split.mouths, range(len(split) if video else 0)))
    columns = {"ids": split.ids, "texts": split.texts, "subsets": split.subsets, "samples": split.samples.tolist()}
    write_json(folder / "index.json", {"format": FORMAT, "video": video, **columns})


def _write_arrays(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        file.writelines(array.tobytes() for array in arrays)


def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != np.prod(shape) * np.dtype(dtype).itemsize:
        raise InputError(f"{path}: missing or of the wrong size. Copy it again, or run `nanbench export` again.")
    if shape[0]:
        return np.asarray(np.memmap(path, dtype, "r", shape=shape))
    return np.zeros(shape, dtype)


class FlatSplit:
    """This reads one split's utterances from its flat files."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        require_format(folder / "index.json", index, FORMAT)
        self.ids: list[str] = index["ids"]
        self.texts: list[str] = index["texts"]
        self.subsets: list[str] = index["subsets"]
        self.samples: np.ndarray = np.array(index["samples"], np.int64)
        self._sample_starts = np.cumsum([0, *self.samples])
        self._frame_starts = np.cumsum([0, *(self.samples // SAMPLES_PER_FRAME + 1)]) * index["video"]
        self._sound = _mapped(folder / _SOUND, "<i2", (self._sample_starts[-1],))
        self._mouths = _mapped(folder / _MOUTHS, "u1", (self._frame_starts[-1], MOUTH_SIZE, MOUTH_SIZE))

    def __len__(self) -> int:
        return len(self.ids)

    def sound(self, index: int) -> np.ndarray:
        return self._sound[self._sample_starts[index] : self._sample_starts[index + 1]]

    def mouths(self, index: int) -> np.ndarray:
        return self._mouths[self._frame_starts[index] : self._frame_starts[index + 1]]
