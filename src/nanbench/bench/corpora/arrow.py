"""The prepared format: memory-mapped Arrow shards, laid out so that `datasets.load_from_disk` opens them.

Training reads them through pyarrow alone, which spares each run the import of `datasets`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nanbench.bench.corpora.clip import FORMAT, MOUTH_SIZE, Utterance
from nanbench.errors import InputError
from nanbench.files import atomic, read_json, write_json

_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "speaker", "subset", "text")),
        ("sound", pa.list_(pa.int16())),
        ("mouths", pa.binary()),
    ]
)


@contextmanager
def shard_writer(path: Path) -> Iterator[Callable[[Utterance], None]]:
    with atomic(path) as partial, partial.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:

        def write(utterance: Utterance) -> None:
            row = vars(utterance) | {"mouths": None if utterance.mouths is None else utterance.mouths.tobytes()}
            writer.write_batch(pa.RecordBatch.from_pylist([row], schema=_SCHEMA))

        yield write


def write_index(folder: Path, shards: dict[str, list[str]], fingerprint: str) -> None:
    """Writes the files by which `datasets` finds the shards."""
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


class ArrowSplit:
    """This reads one split's utterances from its shards."""

    def __init__(self, folder: Path, empty: bool) -> None:
        files = [] if empty else read_json(folder / "state.json")["_data_files"]
        self._rows = [row for entry in files for row in _read_shard(folder / entry["filename"])]
        table = pa.Table.from_batches(self._rows, _SCHEMA)
        self.ids: list[str] = table["id"].to_pylist()
        self.texts: list[str] = table["text"].to_pylist()
        self.subsets: list[str] = table["subset"].to_pylist()
        self.samples: np.ndarray = np.array([len(row["sound"].values) for row in self._rows], np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def sound(self, index: int) -> np.ndarray:
        values = self._rows[index]["sound"][0].values  # whose `to_numpy` would import pandas
        return np.frombuffer(values.buffers()[1], np.int16, len(values), 2 * values.offset)

    def mouths(self, index: int) -> np.ndarray:
        return np.frombuffer(self._rows[index]["mouths"][0].as_buffer(), np.uint8).reshape(-1, MOUTH_SIZE, MOUTH_SIZE)


def _read_shard(path: Path) -> list[Any]:
    try:
        with pa.memory_map(str(path)) as mapped:
            return list(pa.ipc.open_stream(mapped))
    except (OSError, pa.ArrowInvalid):
        raise InputError(f"{path}: missing or damaged. Run `nanbench prepare` again.") from None
