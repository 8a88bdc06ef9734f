"""Checkpoints, trained models, labels and incidents on disk. They load without running pickled code."""

import io
from pathlib import Path
from typing import Any

import torch

from nanbench.errors import InputError
from nanbench.files import atomic, require_format

FORMAT = 1


def save(contents: dict[str, Any], path: Path) -> None:
    # Through memory, as torch's own writer reports a full disk as an internal error.
    buffer = io.BytesIO()
    torch.save(contents | {"format": FORMAT}, buffer)
    with atomic(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: not found.")
    try:
        contents = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(f"{path}: damaged ({type(error).__name__}). Delete it to make it afresh.") from None
    require_format(path, contents, FORMAT)
    return contents
