import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media_files import utterances, write_sound

from nanbench.bench.corpora.clip import split_named
from nanbench.bench.corpora.sources import manifest
from nanbench.errors import InputError

NOISE = np.random.default_rng(0).integers(-9000, 9000, (96000, 2)).astype(np.int16)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "test.txt"

    def read(text):
        path.write_text(text)
        return manifest.list_clips(path)

    return read


@pytest.mark.parametrize(
    ("header", "times"),
    [
        *((header, "3,4") for header in ("start,stop", "start_time,end_time", "begin,end", "Start (s),End (s)")),
        *((header, "3,4") for header in ("startTime,endTime", "onset,offset", "tmin,tmax", "from,to")),
        ("offset,duration_sec", "3,1"),
        ("start_ms,End [ms]", "3000,4000"),
        ("Begin Time,End Time", "00:00:03.000,0:04"),
    ],
)
def test_segment_columns_go_by_many_names(listed, header, times):
    assert listed(f"path,text,{header}\na.wav,x,{times}").clips[0].media.span == (3, 4)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("start_sample,end_sample", "8,90"),
        ("start_frame,n", "8,9"),
        ("start,end", "NaN,2"),
        ("start,stop,duration", "8,16008,1"),
    ],
)
def test_times_that_are_missing_or_in_another_unit_are_refused_by_name(listed, header, values):
    with pytest.raises(InputError, match=f'line 2: "{header.split(",")[0]}"'):
        listed(f"path,text,{header}\na.wav,x,{values}")


def test_columns_that_only_look_like_times_are_passed_over(listed):
    assert listed("path,text,from,to,start_date\na.wav,x,en,de,2024").clips[0].media.span == (0, None)


@given(
    st.lists(st.text('ab ",;\n', min_size=1, max_size=9).map(lambda text: f"x{text}x"), min_size=1, max_size=5),
    st.sampled_from(",;"),
)
def test_what_pythons_csv_writes_is_read_back(listed, texts, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("path", "text"), *(("a.wav", each) for each in texts)]
    )
    assert [clip.text.split() for clip in listed(text.getvalue()).clips] == [each.split() for each in texts]


@given(st.lists(st.text('a "', max_size=5), min_size=2, max_size=5), st.sampled_from("\t,"), st.booleans())
def test_bare_quotation_marks_never_cost_a_row(listed, texts, delimiter, short_rows):
    rows = [["path", "text", *["note"] * short_rows], *([f"{at}.wav", text] for at, text in enumerate(texts))]
    try:
        clips = listed("\n".join(map(delimiter.join, rows))).clips
    except InputError as error:
        assert delimiter == "," and "unclosed quote" in str(error)
    else:
        assert [Path(clip.media.file).stem for clip in clips] == list(map(str, range(len(texts))))


@pytest.mark.parametrize(
    "text",
    [
        *(f"path,text\na.wav,{mark}" for mark in ("NaN", "NA", "#N/A", "\\N", "null")),
        *(json.dumps({"path": "a.wav", "text": value}) for value in (None, float("nan"), False)),
    ],
)
def test_a_missing_value_is_no_word(listed, text):
    listing = listed(text)
    assert not listing.clips and "no transcript" in listing.skipped[0]["reason"]


def test_a_parquet_row_is_cut_unless_it_holds_only_its_segment(prepare, tmp_path):
    whole = write_sound(tmp_path / "a.wav", NOISE[:, 0]).read_bytes()
    rows = [("cut", 1.0, 2.0), ("already", 600.0, 606.0)]
    table = [
        {"id": name, "audio": whole, "text": "x", "begin_time": start, "end_time": end} for name, start, end in rows
    ]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "test.parquet")
    prepare("parquet", tmp_path / "test.parquet")
    found = utterances(tmp_path / "prepared")
    assert np.array_equal(found["cut"][2], NOISE[16000:32000, 0]) and np.array_equal(found["already"][2], NOISE[:, 0])


def test_kaldis_segments_choose_their_channel_and_tr_no_dev_is_for_training(prepare, tmp_path):
    write_sound(tmp_path / "call.wav", NOISE)
    (folder := tmp_path / "data/tr_no_dev").mkdir(parents=True)
    for name, text in {"wav.scp": "r call.wav", "text": "a x\nb y", "segments": "a r 0 1 0\nb r 0 1 1"}.items():
        (folder / name).write_text(text)
    prepare("kaldi", folder)
    for channel, (split, _, sound, _) in enumerate(utterances(tmp_path / "prepared").values()):
        assert split == "train" and np.array_equal(sound, NOISE[:16000, channel])
    assert list(map(split_named, ("train_nodev_sp", "train_dev", "piano_test"))) == ["train", "validation", "test"]
