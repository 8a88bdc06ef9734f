"""Which files make up a checkpoint. It needs no torch, so that a log is never kept waiting for it."""

import re
from pathlib import Path

from nanbench.errors import InputError
from nanbench.files import read_json

_NAME = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|distcp|(pt|pth|ckpt)\.tar)$", re.IGNORECASE)
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")
_INDEX = ".index.json"
_MOST_FILES = 10_000


def is_checkpoint(path: Path) -> bool:
    """Judges by its name, or else by the first bytes of torch's two formats."""
    if _NAME.search(path.name) or path.name.lower().endswith(_INDEX):
        return True
    with path.open("rb") as file:
        start = file.read(256)
    return (start.startswith(b"PK") and b"data.pkl" in start) or start.startswith(b"\x80\x02\x8a\x0al\xfc\x9c")


def _named_by(path: Path) -> list[Path]:
    """Returns all shards, given their index or any one of them."""
    if path.name.lower().endswith(_INDEX):
        shards = read_json(path).get("weight_map")
        if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
            raise InputError(f'{path}: has no "weight_map" that names its shards.')
        return [path.with_name(Path(name).name) for name in sorted(set(shards.values()))]
    shard = _SHARD.fullmatch(path.name)
    if shard and int(shard[4]) <= _MOST_FILES:
        return [
            path.with_name(f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}") for number in range(1, int(shard[4]) + 1)
        ]
    return [path]


def files_of(path: Path) -> list[Path]:
    """Some may be missing."""
    inside = (each for each in sorted(path.rglob("*")) if _NAME.search(each.name) or each.name.endswith(_INDEX))
    files = [each for each in inside if each.is_file()] if path.is_dir() else [path]
    if len(files) > _MOST_FILES:
        raise InputError(f"{path}: has more than the limit of {_MOST_FILES:,} checkpoint files. Give one checkpoint.")
    return list(dict.fromkeys(shard for file in files for shard in _named_by(file)))
