"""The prepared format: memory-mapped Arrow shards, laid out so that `datasets.load_from_disk` opens them.

Training reads them through pyarrow alone, which spares each cell the import of `datasets`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nanbench.corpora.clip import MOUTH_SIZE, SPLITS
from nanbench.errors import InputError
from nanbench.files import atomic, read_json, require_format, write_json

FORMAT = 1
_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "speaker", "subset", "text")),
        ("sound", pa.list_(pa.int16())),
        ("mouths", pa.binary()),
    ]
)


@dataclass(frozen=True)
class Utterance:
    """sound: int16 at 16 kHz. mouths: (samples // 640 + 1, 96, 96) grey bytes, or None."""

    id: str
    speaker: str
    subset: str
    text: str
    sound: np.ndarray
    mouths: np.ndarray | None


@contextmanager
def shard_writer(path: Path) -> Iterator[Callable[[Utterance], None]]:
    with atomic(path) as partial, partial.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:

        def write(utterance: Utterance) -> None:
            row = vars(utterance) | {"mouths": None if utterance.mouths is None else utterance.mouths.tobytes()}
            writer.write_batch(pa.RecordBatch.from_pylist([row], schema=_SCHEMA))

        yield write


def write_index(folder: Path, shards: dict[str, list[str]], fingerprint: str) -> None:
    """The files by which `datasets` finds the shards."""
    for split, names in shards.items():
        state: dict[str, Any] = {
            "_data_files": [{"filename": name} for name in names],
            "_fingerprint": f"{fingerprint}-{split}",
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": split,
        }
        write_json(folder / split / "state.json", state)
        write_json(folder / split / "dataset_info.json", {"description": f"Prepared by nanbench, format {FORMAT}."})
    write_json(folder / "dataset_dict.json", {"splits": list(shards)})


class Split:
    """One split's utterances, by position."""

    def __init__(self, shards: list[Path]) -> None:
        self._rows = [row for shard in shards for row in _read_shard(shard)]
        table = pa.Table.from_batches(self._rows, _SCHEMA)
        self.ids: list[str] = table["id"].to_pylist()
        self.texts: list[str] = table["text"].to_pylist()
        self.subsets: list[str] = table["subset"].to_pylist()
        self.samples: np.ndarray = pc.list_value_length(table["sound"]).to_numpy().astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def sound(self, index: int) -> np.ndarray:
        return self._rows[index]["sound"][0].values.to_numpy()

    def mouths(self, index: int) -> np.ndarray:
        return np.frombuffer(self._rows[index]["mouths"][0].as_buffer(), np.uint8).reshape(-1, MOUTH_SIZE, MOUTH_SIZE)


def _read_shard(path: Path) -> list[Any]:
    try:
        with pa.memory_map(str(path)) as mapped:
            return list(pa.ipc.open_stream(mapped))
    except (OSError, pa.ArrowInvalid):
        raise InputError(f"{path}: missing or damaged. Run `nanbench prepare` again.") from None


class Corpus:
    def __init__(self, folder: Path) -> None:
        summary = folder / "summary.json"
        if not summary.is_file():
            raise InputError(
                f"{folder}: no prepared corpus here (it has no summary.json). Make one with `nanbench prepare`, "
                "for example: nanbench prepare synthetic --out DIR"
            )
        self.folder = folder
        self.summary = read_json(summary)
        require_format(summary, self.summary, FORMAT)
        self.train, self.validation, self.test = (self._open(split) for split in SPLITS)

    def _open(self, name: str) -> Split:
        expected = self.summary["splits"][name]["utterances"]
        files = read_json(self.folder / name / "state.json")["_data_files"] if expected else []
        split = Split([self.folder / name / entry["filename"] for entry in files])
        if len(split) != expected:
            raise InputError(
                f"{self.folder / name}: {len(split)} of {expected} utterances. Run `nanbench prepare` again."
            )
        return split
