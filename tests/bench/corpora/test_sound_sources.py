import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_files import tone, utterances, write_sound

PARTS = {"1-2-0": "train-clean-5", "1-2-1": "train-clean-5", "3-4-0": "dev-clean", "5-6-0": "test-clean"}
TEXTS = dict(zip(PARTS, ["WE LEFT", "AT NINE", "IT'S LATE", "GO HOME"], strict=True))


@pytest.fixture
def flacs(tmp_path):
    paths = {}
    for number, (name, part) in enumerate(PARTS.items()):
        chapter = tmp_path.joinpath("Libri Speech", part, *name.split("-")[:2])
        paths[name] = write_sound(chapter / f"{name}.flac", tone(1, hertz=200 + 50 * number))
        with (chapter / f"{name[:3]}.trans.txt").open("a") as transcripts:
            transcripts.write(f"{name} {TEXTS[name]}\n")
    (chapter / "._5-6-0.flac").write_bytes(b"\0\5\26\7")
    return paths


def kaldi(folder, flacs):
    for number, (name, path) in enumerate(flacs.items()):
        data = folder / "data" / PARTS[name].replace("-", "_")
        data.mkdir(parents=True, exist_ok=True)
        entry = f'flac -c -d -s "{path}" |' if number % 2 else f"../{path.relative_to(folder.parent)}"
        for file, line in (("wav.scp", entry), ("text", TEXTS[name])):
            (data / file).write_text(
                f"{name}\t{line}\r\n\r\n" + ((data / file).read_text() if (data / file).exists() else "")
            )
    return "kaldi", folder / "data"


def table(delimiter, opening="", ending="\n", encoding="utf-8"):
    def write(folder, flacs):
        rows = [["Sentence", " ID ", "Split", "Audio Path"]]
        rows += [
            [f'"{TEXTS[name].title()}{delimiter.strip()}"', name, PARTS[name], str(path)]
            for name, path in flacs.items()
        ]
        (folder / "all.csv").write_bytes(
            (opening + "".join(delimiter.join(row) + ending for row in rows)).encode(encoding)
        )
        return "manifest", folder / "all.csv"

    return write


def json_lines(folder, flacs):
    for name, path in flacs.items():
        with (folder / f"{PARTS[name]}.jsonl").open("a") as lines:
            print(
                json.dumps({"audio_filepath": str(path), "duration": 0.99, "text": TEXTS[name], "id": name}),
                "\n",
                file=lines,
            )
    return "manifest", folder


def parquet(folder, flacs):
    for configuration in ("all", "clean"):
        for name, path in flacs.items():
            row = {
                "file": "/gone",
                "audio": {"bytes": path.read_bytes(), "path": path.name},
                "text": TEXTS[name],
                "id": name,
            }
            (part := folder / configuration / PARTS[name].replace("-", ".")).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist([row | {"speaker_id": 1}]), part / f"000{name[-1]}.parquet")
    return "parquet", folder


def hub(folder, flacs):
    return "hub", parquet(folder, flacs)[1] / "clean"


@pytest.mark.parametrize(
    "layout",
    [
        kaldi,
        json_lines,
        parquet,
        hub,
        table(","),
        table("\t", ending="\r\n\r\n", encoding="utf-16"),
        table(";", "\ufeffMy corpus;;\n\n"),
    ],
)
def test_every_source_gives_the_same_utterances_as_librispeech(prepare, tmp_path, flacs, layout):
    expected = prepare("librispeech", tmp_path / "Libri Speech", out="expected")
    assert (expected["utterances"], expected["seconds"], expected["skipped"]) == (4, 4, [])
    assert utterances(tmp_path / "expected")["3-4-0"][:2] == ("validation", "it's late")
    (tmp_path / "source").mkdir()
    assert prepare(*layout(tmp_path / "source", flacs))["fingerprint"] == expected["fingerprint"]


def data_folder(tmp_path, **files):
    (folder := tmp_path / "data" / "test").mkdir(parents=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def test_kaldi_segments_are_cut_to_the_sample_and_joined_by_key(prepare, tmp_path):
    noise = np.random.default_rng(0).integers(-9000, 9000, 48000).astype(np.int16)
    write_sound(tmp_path / "talk.wav", noise)
    segments = "b rec 2.0 -1\na rec 0.5 1.25\nc rec 2.5 9\nd absent 0 1\n"
    folder = data_folder(tmp_path, wav_scp="rec talk.wav", segments=segments, text="a ONE\nb\nc X\nd X\n")
    summary = prepare("kaldi", folder, "--max-lost", 50)
    found = utterances(tmp_path / "prepared")
    assert np.array_equal(found["a"][2], noise[8000:20000]) and np.array_equal(found["b"][2], noise[32000:])
    assert [entry["reason"] for entry in summary["flagged"]] == ["empty transcript"]
    assert summary["splits"]["test"] == {"utterances": 2, "seconds": 1.75, "lost": 2}


@pytest.mark.parametrize(
    "entry",
    [
        "touch {} |",
        "flac -c -d -s x.flac; touch {} |",
        "flac -c -d -s $(touch {}) |",
        "flac -c -d -s x | sox - {} |",
        "a.ark:12",
    ],
)
def test_a_command_in_wav_scp_is_refused_and_not_run(prepare, tmp_path, entry):
    folder = data_folder(tmp_path, wav_scp="a " + entry.format(tmp_path / "ran"), text="a X")
    assert "wav.scp: the entry" in prepare("kaldi", folder, fails=True)
    assert not (tmp_path / "ran").exists()


def test_a_quotation_mark_in_a_tsv_swallows_no_later_row(prepare, tmp_path):
    for name in "ab":
        write_sound(tmp_path / "clips" / f"{name}.wav")
    (tmp_path / "test.tsv").write_text('path\tsentence\na.wav\t"Stop, she said\nb.wav\tand left"\n')
    prepare("manifest", tmp_path / "test.tsv")
    assert {name: row[1] for name, row in utterances(tmp_path / "prepared").items()} == {
        "a": "stop she said",
        "b": "and left",
    }


def test_a_spreadsheets_quoted_line_break_total_row_and_colour_codes_change_nothing(prepare, tmp_path):
    write_sound(tmp_path / "a.wav")
    rows = 'id\tpath\ttext\tstart\n\x1b[32ma\x1b[0m\ta.wav\t"one&nbsp;two\nthree"\t0,25\nTotal\t\t\t0,25\n'
    (tmp_path / "test.tsv").write_text(rows)
    summary = prepare("manifest", tmp_path / "test.tsv")
    assert (summary["seconds"], summary["skipped"]) == (0.75, [])
    assert utterances(tmp_path / "prepared")["a"][1] == "one two three"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("name,words spoken\na,b\n", "found no header"),
        ("path,text\na.wav,one, two\n", "line 2: more cells than columns"),
        ('path,text\na.wav,"one\nb.wav,two\n', "unclosed quote"),
        ("path,text,split\na.wav,x,holdout\n", 'line 2: the split "holdout"'),
        ("path,text,start,end\na.wav,x,2,1\n", "line 2: a segment cannot run"),
        ("id,path,text\n1,a.wav,x\n1,a.wav,y\n", 'The id "1" stands for two different clips'),
        ('{"path": "a.wav", "text": "x"}\n{"path": \n', "line 2: damaged JSON"),
        ("path,text\nabsent.wav,x\n", "none of the 1 clips can be used"),
        ("path,text\na.wav,x\nabsent.wav,x\n", "1 of 2 clips cannot be used, over the 20%"),
        pytest.param("path,text\n" + "a.wav,x\n" * 2_000_001, "limit of 2,000,000 lines", id="huge"),
    ],
)
def test_a_bad_manifest_stops_with_its_line_and_cause(prepare, tmp_path, contents, message):
    write_sound(tmp_path / "a.wav")
    (tmp_path / "m.csv").write_text(contents)
    assert message in prepare("manifest", tmp_path / "m.csv", fails=True)
    assert not (tmp_path / "prepared" / "summary.json").exists()


@pytest.mark.parametrize(
    ("corpus", "how"), [("grid", "nanbench download grid"), ("librispeech", "openslr.org"), ("lrs", "BBC")]
)
def test_a_missing_corpus_says_where_it_looked_and_how_to_get_it(prepare, tmp_path, corpus, how):
    for place in (tmp_path / "absent", tmp_path):
        message = prepare(corpus, place, fails=True)
        assert str(place) in message and how in message
