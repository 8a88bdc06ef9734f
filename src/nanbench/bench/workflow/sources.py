"""Where a suite's corpus comes from: a folder, a download or nowhere."""

import sys
from pathlib import Path

from nanbench.bench.config.suites import SuiteCorpus
from nanbench.bench.corpora.archives import find_archive
from nanbench.bench.corpora.catalogue import CORPORA, GENERATED, missing_corpus
from nanbench.bench.workflow.jobs import Job
from nanbench.bench.workflow.options import Options
from nanbench.errors import InputError


def source_path(corpus: SuiteCorpus, options: Options) -> Path | None:
    """Where it would lie on disk."""
    if corpus.kind in (*GENERATED, "hub") or not (folder := corpus.source or CORPORA[corpus.kind].folder):
        return None
    return (Path(options.corpora or "corpora").expanduser() / Path(folder).expanduser()).resolve()


def source_jobs(name: str, corpus: SuiteCorpus, options: Options, out: str) -> tuple[Job, dict[str, Job]]:
    """A corpus on disk is used in place. An open one is fetched, unless a `corpora` folder was meant to have it."""
    kind = CORPORA[corpus.kind]
    folder, parts = corpus.source or kind.folder, corpus.download or kind.download
    if (path := source_path(corpus, options)) is None:
        return Job([], [folder] if folder else []), {}
    if path.exists():
        return Job([], [str(path)]), {}
    if parts and (options.download or not (options.corpora or corpus.source)):
        for part in parts:
            find_archive(corpus.kind, part)
        mirror = ["--mirror", options.mirror] if options.mirror else []
        downloads = {f"{name}/{part}": Job([], [corpus.kind, part, *mirror]) for part in parts}
        return Job([f"{out}/downloads/{each}.done" for each in downloads], [f"{out}/downloads/{name}"]), downloads
    problem = f"{missing_corpus(corpus.kind, path)} Name the folder that holds {folder}/ with --config corpora=DIR"
    if parts:
        raise InputError(f"{problem}, or add download=true.")
    # No error yet, so that a dry run can list its jobs and the other corpora's cells can go ahead.
    print(f"nanbench: {problem}.", file=sys.stderr)
    return Job([], [str(path)]), {}
