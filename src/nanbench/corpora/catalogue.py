"""The corpora that nanbench reads, and how to get each."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from nanbench.corpora.clip import Listing
from nanbench.errors import InputError, require_known


@dataclass(frozen=True)
class Kind:
    folder: str | None  # its usual name under a `corpora` folder
    holds: str
    how_to_get: str = ""


CORPORA = {
    "synthetic": Kind(None, "nothing: it is generated"),
    "grid": Kind(
        "grid",
        "videos such as s1/bbaf2n.mpg",
        "GRID is at https://zenodo.org/records/3625687, in one archive for each speaker.",
    ),
    "librispeech": Kind(
        "LibriSpeech",
        "parts such as train-clean-100/ and test-clean/",
        "LibriSpeech is at https://www.openslr.org/12.",
    ),
}


def missing_corpus(kind: str, source: Path) -> InputError:
    state = "nothing of it is there" if source.exists() else "that does not exist"
    return InputError(
        f"Looked for the {kind} corpus in {source.absolute()}, but {state}. "
        f"It should hold {CORPORA[kind].holds}. {CORPORA[kind].how_to_get}".strip()
    )


def list_corpus(kind: str, source: str | None) -> Listing:
    require_known("corpus", kind, CORPORA)
    reader = importlib.import_module(f"nanbench.corpora.sources.{kind}")
    if kind == "synthetic":
        if source:
            raise InputError(f"The synthetic corpus is generated, and takes no SOURCE ({source}).")
        return reader.list_clips()
    if not source:
        raise InputError(f"Give the SOURCE of the {kind} corpus: {CORPORA[kind].holds}. {CORPORA[kind].how_to_get}")
    path = Path(source).expanduser().resolve()
    listing: Listing = reader.list_clips(path) if path.exists() else Listing()
    if not (listing.clips or listing.skipped):
        raise missing_corpus(kind, path)
    return listing
