"""A prepared corpus, as training reads it."""

import hashlib
import json
from pathlib import Path

from nanbench.bench.corpora.clip import FORMAT, SPLITS, Split
from nanbench.bench.corpora.flat import FlatSplit
from nanbench.errors import InputError
from nanbench.files import read_json, require_format


class Corpus:
    """This opens a prepared folder, and gives its summary and its three splits."""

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

    @property
    def fingerprints(self) -> set[str]:
        """These are its own fingerprint, and the one that it would have without its video."""
        return set(filter(None, [self.summary["fingerprint"], self.summary.get("sound")]))

    @property
    def transcripts(self) -> str:
        """This is a digest of each utterance's split, id and text, and of no signal."""
        splits = [
            sorted(zip(split.ids, split.texts, strict=True)) for split in (self.train, self.validation, self.test)
        ]
        return hashlib.sha256(json.dumps(splits).encode()).hexdigest()[:16]

    def _open(self, name: str) -> Split:
        expected = self.summary["splits"][name]["utterances"]
        split: Split
        if self.summary.get("flat"):
            split = FlatSplit(self.folder / name)
        else:
            from nanbench.bench.corpora.arrow import ArrowSplit  # an export has no pyarrow

            split = ArrowSplit(self.folder / name, empty=not expected)
        if len(split) != expected:
            raise InputError(
                f"{self.folder / name}: {len(split)} of {expected} utterances. Run `nanbench prepare` again."
            )
        return split
