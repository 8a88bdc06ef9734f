import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from media_files import utterances, write_sound

from nanbench.bench.config.cell import Cell
from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.corpora.catalogue import REENCODED_GRID
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.sources import grid
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.records import Record

RECORDS = Path(__file__).parents[3] / "results/records"


def test_every_published_record_lies_where_it_should_and_has_the_key_of_its_settings():
    """So a new setting that changed the keys of stored runs would show here."""
    paths = sorted(RECORDS.rglob("*.json"))
    for path in paths:
        record = Record.read(path)
        assert path == RECORDS / record.published_path
        assert (Cell.recorded(record, path).key == record.key) == record.holds_under(PROTOCOL)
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
            "DISAGREES in its WER",
        ),
        ({"seed": 1}, "it was edited"),
        ({"protocol": 7}, "of protocol 7"),
    ],
)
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
