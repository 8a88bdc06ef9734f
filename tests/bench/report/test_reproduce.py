import io
import json
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from loopback import serving
from media_files import utterances, write_sound

from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.sources import grid
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.records import Record
from nanbench.bench.workflow import finding_records, record_data

RECORDS = Path(__file__).parents[3] / "results/records"


def test_every_published_record_lies_where_it_should_and_has_the_key_of_its_settings():
    """So a new setting that changed the keys of stored runs would show here."""
    paths = sorted(RECORDS.rglob("*.json"))
    for path in paths:
        record = Record.read(path)
        assert path == RECORDS / record.published_path
        assert RunSpec.recorded(record, path).key == record.key and record.holds_under(PROTOCOL)
    assert paths


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({}, "agrees, to every digit"),
        ({"curves": {}}, "Its digits differ"),
        ({"outcome": "diverged"}, "DISAGREES in its outcome"),
        ({"outcome": "diverged", "hardware": "Other, 1 thread"}, "DISAGREES in its outcome.\nThis hardware rounds"),
        (
            {
                "scores": [
                    {"split": "test", "subset": None, "condition": "clean", "reading": "beam", "tally": [[0, 6, 9]]}
                ]
            },
            "DISAGREES in its outcome and WER",
        ),
        ({"seed": 1}, "it was edited"),
        ({"protocol": 7}, "of protocol 7"),
        ({"config": {"ramp": {"window": 200}}}, "is of a ramp"),
    ],
)
@pytest.mark.slow
def test_a_record_reproduces_and_a_changed_one_does_not(train, small_corpus, tmp_path, capsys, change, finding):
    from nanbench.cli import main

    (tmp_path / "record.json").write_text(json.dumps(train("avec_ao", "--seed", 3, updates=2) | change))
    status = main(["reproduce", str(tmp_path), "--data", str(small_corpus), "--out", str(tmp_path / "again")])
    assert finding in "".join(capsys.readouterr()) and (status == 0) == ("digit" in finding)


def test_other_data_is_refused_and_the_record_is_never_overwritten(cli, train, small_corpus, tmp_path):
    published = min(RECORDS.glob("*/grid/avec_ao/*.json"))
    assert "not the data of this record" in cli("reproduce", published, "--data", small_corpus, fails=True)
    train("avec_ao", updates=1)
    assert "overwritten" in cli("reproduce", tmp_path / "run", "--out", tmp_path / "run", fails=True)


@pytest.mark.slow
def test_another_encoding_of_the_same_utterances_is_taken_and_other_transcripts_are_not(
    cli, train, small_corpus, tmp_path
):
    def prepared(name, ending, word=""):
        rows = ["id,path,text,split"]
        for number, (utterance, (split, text, sound, _)) in enumerate(utterances(small_corpus).items()):
            rows.append(f"{utterance},{write_sound(tmp_path / f'{number}.{ending}', sound)},{text}{word},{split}")
        (tmp_path / "m.csv").write_text("\n".join(rows))
        cli("prepare", "manifest", tmp_path / "m.csv", "--out", tmp_path / name, "--jobs", 1)
        return tmp_path / name

    train("avec_ao", updates=2)
    again = ["reproduce", tmp_path / "run", "--out", tmp_path / "again", "--data"]
    said = cli(*again, prepared("lossy", "mp3"))
    assert "another encoding: the same utterances and transcripts" in said and "Its digits differ" in said
    assert "not the data of this record" in cli(*again, prepared("other", "wav", " now"), fails=True)


def test_the_published_records_know_the_transcripts_of_grid(real_corpora):
    clips = grid.list_clips(real_corpora / "grid").clips
    corpus = Corpus.__new__(Corpus)
    for split in SPLITS:
        ids, texts = zip(*((clip.id, clip.text) for clip in clips if clip.split == split), strict=True)
        setattr(corpus, split, SimpleNamespace(ids=ids, texts=texts))
    assert corpus.transcripts == REENCODED_GRID.transcripts


@pytest.mark.slow
def test_a_key_finds_its_record_downloads_its_corpus_and_prepares_no_video(
    cli, train, real_corpora, tmp_path, monkeypatch
):
    archive = io.BytesIO()
    (tmp_path / "own/s1").mkdir(parents=True)
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in (real_corpora / "grid-originals").iterdir():
            zipped.write(path, f"s1/{path.name}")
            (tmp_path / "own/s1" / path.name).symlink_to(path)
    cli("prepare", "grid", tmp_path / "own", "--out", tmp_path / "filmed", "--jobs", 1)
    record = Record(**train("avec_ao", "--precision", "fp16", updates=9, data=tmp_path / "filmed"))
    record.write(tmp_path / "results/records" / record.published_path)
    monkeypatch.setattr(finding_records, "RESULTS", tmp_path / "results")
    monkeypatch.chdir(tmp_path)
    with serving(archive.getvalue()) as (address, requests):
        said = cli("reproduce", record.key.upper(), "--mirror", address)
        cli("reproduce", record.key, "--mirror", address)
    assert len(requests) == 1 and not Corpus(tmp_path / "out/reproduced/data/grid+sound").summary["video"]
    assert "to every digit" in said and "another encoding" not in said
    assert said.count("NaN") == said.count("an in-place sum in the attention") == 2 and "diverged" not in said
    assert "No record has the key" in cli("reproduce", "0123456789", fails=True)


@pytest.mark.slow
def test_the_published_librispeech_clips_are_selected_from_the_archives(real_corpora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archives = {}
    for part in ("train-clean-5", "test-clean"):
        chapter = tmp_path / part / "1/2"
        chapter.mkdir(parents=True)
        write_sound(chapter / f"1-2-{len(part)}.flac")
        (chapter / "1-2.trans.txt").write_text(f"1-2-{len(part)} NOT ON THE LIST")
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=0, dereference=True) as archive:
            archive.add(real_corpora / "LibriSpeech" / part, f"LibriSpeech/{part}")
            archive.add(tmp_path / part / "1", f"LibriSpeech/{part}/1")
        archives[f"/{part}.tar.gz"] = packed.getvalue()
    record = Record.read(min(RECORDS.glob("*/librispeech/*/*.json")))
    with serving(archives) as (address, _):
        corpus = record_data.data_of(record, record_data.Places(Path("out"), mirror=address), video=False, jobs=1)
    assert corpus.summary["fingerprint"] == record.data.fingerprint


@pytest.mark.parametrize(
    ("text", "problem"), [("u0 train\nu9 test", "lacks 1 of these 2"), ("u0", "needs a split"), ("", "no clip")]
)
def test_a_list_of_clips_that_cannot_be_followed_is_refused(cli, tmp_path, text, problem):
    (tmp_path / "m.csv").write_text(f"id,path,text\nu0,{write_sound(tmp_path / 'a.wav')},one")
    (tmp_path / "clips.txt").write_text(text)
    said = cli(
        "prepare",
        "manifest",
        tmp_path / "m.csv",
        "--clips",
        tmp_path / "clips.txt",
        "--out",
        tmp_path / "out",
        fails=True,
    )
    assert "clips.txt" in said and problem in said
