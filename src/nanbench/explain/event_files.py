"""TensorBoard's event files, read through its own library."""

from collections import defaultdict
from importlib import import_module
from pathlib import Path

from nanbench.errors import InputError
from nanbench.explain.terms import Record, normal


def event_files(path: Path) -> list[Path]:
    """Gives the file itself if it is one, or those in a folder and in its folders for training and evaluation."""
    candidates = [*path.glob("*"), *path.glob("*/*")] if path.is_dir() else [path]
    return sorted(each for each in candidates if "tfevents" in each.name and each.is_file())


def event_records(path: Path) -> list[Record]:
    """A resumed run writes a step again, and its later values count."""
    try:
        loaders = import_module("tensorboard.backend.event_processing.event_file_loader")
        tensors = import_module("tensorboard.util.tensor_util")
    except ImportError:
        raise InputError(f"{path}: reading event files needs the package tensorboard.") from None
    files = event_files(path)
    parts = {file.parent.name for file in files}
    if len(parts) > 1 and not all(
        name.lower().startswith(("train", "val", "eval", "dev", "test", path.name.lower())) for name in parts
    ):
        raise InputError(f"{path}: holds several runs ({', '.join(sorted(parts)[:5])}). Give the folder of one.")
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for file in files:
        part = file.parent.name if len(parts) > 1 and file.parent != path else ""
        for event in loaders.EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                array = tensors.make_ndarray(value.tensor) if value.HasField("tensor") else None
                if array is not None and array.shape == () and array.dtype.kind in "fiu":
                    steps[event.step][normal(f"{part} {value.tag}")] = float(array)
    return [Record(0, {"global_step": step} | terms) for step, terms in sorted(steps.items())]
