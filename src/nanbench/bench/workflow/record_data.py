"""The data that a record was trained on: finding it, or downloading and preparing it."""

import sys
from dataclasses import dataclass
from pathlib import Path

from nanbench.bench.config.suites import SuiteCorpus, find_suite, suite_files
from nanbench.bench.corpora.archives import find_archive
from nanbench.bench.corpora.catalogue import CORPORA, FILMED, GENERATED, REENCODED_GRID, missing_corpus
from nanbench.bench.corpora.downloading import download
from nanbench.bench.corpora.selection import Selection
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.locks import writing_to
from nanbench.bench.records import Record, file_name
from nanbench.bench.workflow.preparing import SOUND_ONLY
from nanbench.bench.workflow.sources import source_path
from nanbench.errors import InputError

_CODEC_SLACK = 0.2  # seconds that an encoder may add to a clip
_MOST_LOST = 20  # percent, as `nanbench prepare` allows


@dataclass(frozen=True)
class Places:
    """These are where corpora may be found, and where what is made goes."""

    out: Path
    corpora: str | None = None
    mirror: str | None = None


def data_of(record: Record, places: Places, *, video: bool, jobs: int) -> Corpus:
    """Takes the record's data from the workflow's folder if it is there. Otherwise it is prepared, once."""
    name = file_name(record.corpus)
    names = [name] if video else [name, name + SOUND_ONLY]
    for folder in (places.out / place / each for place in ("data", "reproduced/data") for each in names):
        if (folder / "summary.json").exists():
            corpus = Corpus(folder)
            if _has_same_utterances(record, corpus) and (corpus.summary["video"] or not video):
                return corpus

    from nanbench.bench.corpora.prepare import prepare

    suite, known = _definition(record)
    video = video or known.kind not in FILMED
    folder = places.out / "reproduced/data" / (name if video else name + SOUND_ONLY)
    listing = Selection(known.kind, _source(name, known, places), known.clip_list(suite), video).listing()
    with writing_to(folder):
        prepare(record.corpus, listing, folder, jobs=jobs, max_lost=_MOST_LOST)
    return Corpus(folder)


def _definition(record: Record) -> tuple[Path, SuiteCorpus]:
    """Finds the suite that defines this corpus for this size of model. A plain corpus needs no definition."""
    for path, suite in map(find_suite, suite_files()):
        if suite.size == record.size and record.corpus in suite.corpora:
            return path, suite.corpus(record.corpus, path)
    if record.corpus in GENERATED or (record.corpus in CORPORA and CORPORA[record.corpus].folder):
        return Path(), SuiteCorpus(kind=record.corpus)
    raise InputError(f'No suite says where the corpus "{record.corpus}" comes from. Prepare it, and give --data DIR.')


def _source(name: str, corpus: SuiteCorpus, places: Places) -> str | None:
    path = source_path(corpus, places.corpora)
    if path is None:
        return corpus.source
    if path.exists():
        return str(path)
    if places.corpora or not corpus.parts:
        raise missing_corpus(corpus.kind, path)
    folder = places.out / "downloads" / name
    # The data is held to the record itself, so a mirror may pack it anew. The workflow never reads such a copy.
    if places.mirror and not all((folder / part).is_dir() for part in corpus.parts):
        folder = places.out / "reproduced/downloads" / name
    with writing_to(folder):
        for part in corpus.parts:
            archive = find_archive(corpus.kind, part)
            if not (folder / part).is_dir():
                print(f"nanbench: downloading {archive.name} to {folder}", file=sys.stderr)
            download(archive, folder / part, places.mirror, None if places.mirror else archive.checksum)
    return str(folder)


def encoding_note(record: Record, corpus: Corpus) -> str:
    """It is empty for the record's very data. What is not another encoding of that data is refused."""
    if record.data.identity in corpus.fingerprints:
        return ""
    if not _has_same_utterances(record, corpus):
        train = record.data.splits.train.utterances
        raise InputError(
            f"{corpus.folder}: not the data of this record, which is {record.corpus} with {train} training utterances. "
            "Another encoding will do, but only of the same ids, splits and transcripts."
        )
    same = "the same utterances and transcripts"
    if not _transcripts(record):
        same = "as many utterances, as long (the record names none)"
    return f"This run used another encoding: {same}, with other samples. Only outcomes and intervals can agree."


def _transcripts(record: Record) -> str | None:
    return record.data.transcripts or dict([REENCODED_GRID]).get(record.data.fingerprint)


def _has_same_utterances(record: Record, corpus: Corpus) -> bool:
    for name, size in record.data.splits:
        here = corpus.summary["splits"][name]
        if size and size.utterances != here["utterances"]:
            return False
        if size and abs(size.seconds - here["seconds"]) > _CODEC_SLACK * size.utterances:
            return False
    transcripts = _transcripts(record)
    if transcripts:
        return transcripts == corpus.transcripts
    return record.corpus == corpus.summary["corpus"]
