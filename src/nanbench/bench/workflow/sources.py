"""Where a suite's corpus comes from: a folder, a download or nowhere."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from nanbench.bench.config.suites import SuiteCorpus
from nanbench.bench.corpora.archives import find_archive
from nanbench.bench.corpora.catalogue import CORPORA, GENERATED, missing_corpus
from nanbench.bench.workflow.jobs import Job
from nanbench.bench.workflow.options import Options
from nanbench.errors import InputError


@dataclass(frozen=True)
class Source:
    """This is what `nanbench prepare` is given, and the jobs that must fetch it first."""

    place: str | None
    downloads: dict[str, Job] = field(default_factory=dict)


def source_path(corpus: SuiteCorpus, corpora: str | None) -> Path | None:
    """Returns where it would lie on disk."""
    if corpus.kind in (*GENERATED, "hub") or not (folder := corpus.source or CORPORA[corpus.kind].folder):
        return None
    return (Path(corpora or "corpora").expanduser() / Path(folder).expanduser()).resolve()


def find_source(name: str, corpus: SuiteCorpus, options: Options, out: str) -> Source:
    """A corpus on disk is used in place. An open one is fetched, unless a `corpora` folder was meant to have it."""
    folder = corpus.source or CORPORA[corpus.kind].folder
    path = source_path(corpus, options.corpora)
    if path is None:
        return Source(folder)
    if path.exists():
        return Source(str(path))
    if corpus.parts and (options.download or not (options.corpora or corpus.source)):
        for part in corpus.parts:
            find_archive(corpus.kind, part)
        mirror = ["--mirror", options.mirror] if options.mirror else []
        downloads = {f"{name}/{part}": Job([], [corpus.kind, part, *mirror]) for part in corpus.parts}
        return Source(f"{out}/downloads/{name}", downloads)
    problem = f"{missing_corpus(corpus.kind, path)} Name the folder that holds {folder}/ with --config corpora=DIR"
    if corpus.parts:
        raise InputError(f"{problem}, or add download=true.")
    # No error yet, so that a dry run can list its jobs and the other corpora's runs can go ahead.
    print(f"nanbench: {problem}.", file=sys.stderr)
    return Source(str(path))
