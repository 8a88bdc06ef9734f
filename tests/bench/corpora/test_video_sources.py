import shutil

import numpy as np
import pytest
from media_files import tone, utterances, write_sound, write_video

from nanbench.bench.corpora.clip import split_by_hash
from nanbench.bench.corpora.frames import read_frames
from nanbench.bench.corpora.mouth import track_mouth
from nanbench.bench.corpora.sources.grid import sentence

CLIPS = {"bbaf2n": "train", "bbaf3s": "validation", "bbaf4p": "test"}
GREY = np.full((160, 160), 128, np.uint8)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        file.write(text)


def distributed(stem, video, text):
    write(stem.with_suffix(".txt"), f"Text:  {text.upper()} {{LG}}\r\nConf:  4\r\n")
    shutil.copy(video, stem.with_suffix(".mp4"))


def lrs2(root, number, split, video, text, sound, mouths):
    distributed(root / f"mvlrs_v1/main/6100000000000000042/0000{number}", video, text)
    write(
        root / f"{split.replace('validation', 'val')}.txt",
        f"\ufeff6100000000000000042/0000{number}{' NF' * (split == 'test')}\n\n",
    )


def lrs3(root, number, split, video, text, sound, mouths):
    distributed(root / f"{'test' if split == 'test' else 'trainval'}/AbCdEfGhIjK/5000{number}", video, text)


def auto_avsr(root, number, split, video, text, sound, mouths):
    name = f"trainval/AbCdEfGhIjK/5000{number}"
    write_video(root / f"lrs3/lrs3_video_seg16s/{name}.mp4", mouths, None if number else sound / 32768)
    if number:
        write_sound(root / f"lrs3/lrs3_video_seg16s/{name}.wav", sound)
    write(root / f"lrs3/lrs3_text_seg16s/{name}.txt", f"LG {text.upper()}")
    for ending in ("csv", "4.0.csv"):
        write(
            root / f"labels/lrs3_{split}_transcript_lengths_seg16s.{ending}",
            f"lrs3,lrs3_video_seg16s/{name}.mp4,75,4811 77\n",
        )


def av_hubert(root, number, split, video, text, sound, mouths):
    name, lists = f"trainval/AbCdEfGhIjK/5000{number}", root / "30h_data" / split.replace("validation", "valid")
    write_video(root / f"video/{name}.mp4", mouths)
    write_sound(root / f"audio/{name}.wav", sound)
    write(lists.with_suffix(".tsv"), f"/\n{name}\t/moved/video/{name}.mp4\t/moved/audio/{name}.wav\t75\t{len(sound)}\n")
    write(lists.with_suffix(".wrd"), f"{text}\n")


@pytest.mark.parametrize("layout", [lrs2, lrs3, auto_avsr, av_hubert])
@pytest.mark.slow
def test_real_grid_clips_prepare_the_same_in_each_lrs_layout(prepare, real_corpora, tmp_path, layout):
    (tmp_path / "s1").mkdir()
    for name in CLIPS:
        (tmp_path / "s1" / f"{name}.mp4").symlink_to(real_corpora / "grid/s1" / f"{name}.mp4")
    prepare("grid", tmp_path / "s1", out="expected")
    expected = utterances(tmp_path / "expected")
    for number, (name, split) in enumerate(CLIPS.items()):
        layout(tmp_path / "lrs", number, split, tmp_path / "s1" / f"{name}.mp4", *expected[f"s1/{name}"][1:])
    summary = prepare("lrs", tmp_path / "lrs")
    found = {row[1]: row for row in utterances(tmp_path / "prepared").values()}
    assert (len(found), summary["skipped"], summary["fixed_boxes"]) == (3, [], 0)
    for name, split in CLIPS.items():
        _, text, sound, mouths = expected[f"s1/{name}"]
        assert np.array_equal(found[text][2], sound) and np.array_equal(found[text][3], mouths)
        assert found[text][0] == split or (layout is lrs3 and split == "validation")


def test_the_mouth_is_found_for_each_speaker_and_follows_a_moved_face(prepare, real_corpora, tmp_path):
    summary = prepare("grid", real_corpora / "grid-originals")
    assert (summary["utterances"], summary["skipped"]) == (10, [])
    assert (tmp_path / "prepared/contact-sheet.png").stat().st_size > 50_000
    for _, _, _, mouths in utterances(tmp_path / "prepared").values():
        movement = mouths.astype(np.float32).std(axis=0)
        assert movement[32:64, 24:72].mean() > 1.2 * movement.mean(), "the lips move most, and lie in the middle"
    frames = read_frames(real_corpora / "grid/s1/bbaf2n.mp4")
    # The middle of the box that is known for speaker 1.
    assert track_mouth(frames).mean(0)[:2] == pytest.approx([160, 214], abs=8)
    assert track_mouth([np.roll(frame, 60, axis=1) for frame in frames]).mean(0)[:2] == pytest.approx([220, 214], abs=8)


def test_grid_names_spell_the_words_of_its_own_alignments_and_fix_the_split(real_corpora):
    alignments = sorted((real_corpora / "grid/alignments/s1").iterdir())
    for path in alignments:
        words = [line.split()[2] for line in path.read_text().splitlines()]
        assert sentence(path.stem) == " ".join(word for word in words if word not in ("sil", "sp"))
    splits = [split_by_hash(path.stem) for path in alignments]
    assert [splits.count(name) for name in ("train", "validation", "test")] == [810, 101, 89]


def test_a_long_pretraining_clip_is_cut_between_words_and_a_faceless_one_gets_the_fixed_box(prepare, tmp_path):
    clock = [np.full((160, 160), index // 2, np.uint8) for index in range(500)]
    sound = np.random.default_rng(0).integers(-9000, 9000, 20 * 16000) / 32768
    write_video(tmp_path / "lrs/pretrain/talk/00001.mp4", clock, sound)
    table = "".join(f"W{index} {2 * index + 0.4:.2f} {2 * index + 1.6:.2f} 6.3\n" for index in range(10))
    write(
        tmp_path / "lrs/pretrain/talk/00001.txt",
        f"Text:  UNUSED\nConf:  4\nRef: x\n\nWORD\tSTART\tEND\tASDSCORE\n{table}",
    )
    assert prepare("lrs", tmp_path / "lrs")["fixed_boxes"] == 2
    first, second = utterances(tmp_path / "prepared").values()
    assert (first[1], second[1]) == ("w0 w1 w2 w3 w4 w5 w6 w7", "w8 w9")
    assert np.array_equal(second[2], sound[int(16.2 * 16000) : int(19.6 * 16000)] * 32768)
    assert second[3][0, 0, 0] == 16.2 * 25 // 2


@pytest.fixture
def hubert_lists(tmp_path):
    rows = ["/"]
    for name, frames in (("a", 25), ("b", 23), ("c", 10)):
        video, sound = (
            write_video(tmp_path / f"{name}.mp4", [GREY] * frames),
            write_sound(tmp_path / f"{name}.wav", tone()),
        )
        rows.append(f"{name}\t{video}\t{sound}\t{frames}\t16000")
    write(tmp_path / "lists/test.tsv", "\r\n".join(rows) + "\r\n\r\n")
    return tmp_path / "lists"


def test_a_blank_wrd_line_is_an_empty_transcript_and_only_small_length_gaps_are_mended(prepare, tmp_path, hubert_lists):
    write(hubert_lists / "test.wrd", "\r\nsecond\r\nthird\r\n\r\n")
    summary = prepare("lrs", hubert_lists, "--max-lost", 50)
    found = utterances(tmp_path / "prepared")
    assert {name: (row[1], len(row[3])) for name, row in found.items()} == {"a": ("", 26), "b": ("second", 26)}
    assert summary["skipped"][0]["reason"] == "1.00 s of sound but 0.40 s of video"


@pytest.mark.parametrize("words", ["one\ntwo\n", "one\n\ntwo\nthree\n"])
def test_a_wrd_file_of_another_length_is_an_error(prepare, hubert_lists, words):
    write(hubert_lists / "test.wrd", words)
    assert "lines for the 3 clips of test.tsv" in prepare("lrs", hubert_lists, fails=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/lrs3_test_transcript_lengths_seg16s.csv": "lrs3,lrs3_video_seg16s/test/a/1.mp4,5,48 7"}, "token ids"),
        ({"test/talk/00001.txt": "Text:  A\nFRAME X Y W H\n"}, "has no video"),
        ({"mvlrs_v1/main/1/00001.mp4": "x"}, "LRS2 needs its lists"),
    ],
)
def test_an_incomplete_lrs_copy_says_what_it_lacks(prepare, tmp_path, files, message):
    for name, text in files.items():
        write(tmp_path / "lrs" / name, text)
    assert message in prepare("lrs", tmp_path / "lrs", fails=True)
