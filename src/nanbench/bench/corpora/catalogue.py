"""The corpora that nanbench reads, and how to get each."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nanbench.errors import InputError, require_known

if TYPE_CHECKING:
    from nanbench.bench.corpora.clip import Listing


@dataclass(frozen=True)
class Kind:
    """This says where a kind of corpus lies, and what to tell a user who lacks it."""

    folder: str | None  # its usual name under a `corpora` folder
    holds: str
    how_to_get: str = ""
    download: tuple[str, ...] = ()  # the parts that the workflow fetches, unless a suite names others

    @property
    def advice(self) -> str:
        return f"It should hold {self.holds}. {self.how_to_get}".strip()


GENERATED = ("synthetic", "synthetic_easy")
FILMED = ("grid", "lrs")  # most of the time of preparing these goes into their video
CORPORA = {
    "synthetic": Kind(None, "nothing: it is generated"),
    "synthetic_easy": Kind(None, "nothing: it is generated"),
    "grid": Kind(
        "grid",
        "videos such as s1/bbaf2n.mpg",
        "Get it with `nanbench download grid s1 --out DIR`, or from https://zenodo.org/records/3625687.",
        ("s1",),
    ),
    "librispeech": Kind(
        "LibriSpeech",
        "parts such as train-clean-100/ and test-clean/",
        "Get it with `nanbench download librispeech PART --out DIR`, or from https://www.openslr.org/12.",
        ("train-clean-5", "dev-clean-2", "test-clean"),
    ),
    "lrs": Kind(
        "lrs",
        "LRS2 or LRS3: as distributed, or as prepared for Auto-AVSR or AV-HuBERT",
        "LRS cannot be downloaded. LRS2 needs an agreement with the BBC "
        "(https://www.robots.ox.ac.uk/~vgg/data/lip_reading/), "
        "and LRS3's download was withdrawn: use your group's copy.",
    ),
    "kaldi": Kind(None, "wav.scp and text, or a folder with them for each split"),
    "manifest": Kind(None, "a CSV, TSV or JSON Lines file with a sound path and a text in each row, or be one"),
    "parquet": Kind(None, "Parquet files with a sound and a text column, or be one"),
    "hub": Kind(None, "the name of a data set that datasets.load_dataset knows, as NAME or NAME:CONFIGURATION"),
}


class Copy(NamedTuple):
    """This tells one prepared copy of a corpus from another."""

    fingerprint: str
    transcripts: str


# GRID's speaker 1 with its video as H.264, on which the first releases' results were made.
# Some records hold only the fingerprint.
REENCODED_GRID = Copy("1ca7db63cab47141", "73cc89cadb54803b")


def missing_corpus(kind: str, source: Path) -> InputError:
    state = "nothing of it is there" if source.exists() else "that does not exist"
    return InputError(f"Looked for the {kind} corpus in {source.absolute()}, but {state}. {CORPORA[kind].advice}")


def list_corpus(kind: str, source: str | None) -> "Listing":
    require_known("corpus", kind, CORPORA)
    reader = importlib.import_module(f"nanbench.bench.corpora.sources.{kind}")
    if kind in GENERATED:
        if source:
            raise InputError(f"The {kind} corpus is generated, and takes no SOURCE ({source}).")
        return reader.list_clips()
    if not source:
        raise InputError(f"Give the SOURCE of the {kind} corpus. {CORPORA[kind].advice}")
    if kind == "hub":
        return reader.list_clips(source)
    path = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 (a link keeps its own name, which may tell the split)
    listing: Listing | None = reader.list_clips(path) if path.exists() else None
    if not (listing and (listing.clips or listing.skipped)):
        raise missing_corpus(kind, path)
    return listing
