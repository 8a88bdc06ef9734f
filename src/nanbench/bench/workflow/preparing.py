"""The jobs that download and prepare a suite's corpora, and which prepared folder each run reads."""

from pathlib import Path

from nanbench.bench.config.suites import Suite
from nanbench.bench.corpora.catalogue import FILMED
from nanbench.bench.corpora.selection import Selection
from nanbench.bench.workflow.jobs import Job
from nanbench.bench.workflow.options import Options
from nanbench.bench.workflow.sources import find_source, source_path

SOUND_ONLY = "+sound"  # ends the name of a folder that was prepared without video; no corpus's name has a +


class Preparation:
    """It adds a corpus's jobs when the first run asks for its data."""

    def __init__(self, suite: Suite, path: Path, options: Options, out: str) -> None:
        self._suite = suite
        self._path = path
        self._options = options
        self._out = out
        self.download: dict[str, Job] = {}
        self.prepare: dict[str, Job] = {}
        self.selections: dict[str, Selection] = {}  # of the jobs that prepare

    def is_on_disk(self, corpus: str) -> bool:
        path = source_path(self._suite.corpus(corpus, self._path), self._options.corpora)
        return path is None or path.exists()

    def data_for(self, corpus: str, *, reads_video: bool, video_is_wanted: bool) -> str:
        """Names the folder under out/data. `video_is_wanted` says whether any run of this call reads the video."""
        if corpus not in self.prepare:
            self._add(corpus)
        sound_only = corpus + SOUND_ONLY
        if reads_video or sound_only not in self.prepare:
            return corpus
        # A run must go on with the folder that it began with, whatever later calls ask for.
        if Path(self._out, "data", sound_only).exists():
            return sound_only
        has_begun = any(Path(self._out, place, corpus).exists() for place in ("data", "cells"))
        return corpus if has_begun or video_is_wanted else sound_only

    def _add(self, name: str) -> None:
        corpus = self._suite.corpus(name, self._path)
        source = find_source(name, corpus, self._options, self._out)
        self.download |= source.downloads
        inputs = [f"{self._out}/downloads/{each}.done" for each in source.downloads]
        folders = {name: True, name + SOUND_ONLY: False} if corpus.kind in FILMED else {name: True}
        for folder, video in folders.items():
            selection = Selection(corpus.kind, source.place, corpus.clip_list(self._path), video)
            self.selections[folder] = selection
            self.prepare[folder] = Job(inputs, [*selection.arguments, "--name", name], self._suite.resources)
