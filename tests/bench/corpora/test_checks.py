import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from media_files import tone, utterances, write_sound, write_video

from nanbench.bench.corpora.clip import UnusableError
from nanbench.bench.corpora.decoding import read_sound
from nanbench.bench.corpora.frames import read_frames
from nanbench.bench.corpora.sources import synthetic

GREY = np.full((96, 96), 128, np.uint8)


def manifest(tmp_path, rows):
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return "manifest", tmp_path / "test.jsonl"


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "error"),
    [
        ("a.wav", 44100, 2, "PCM_24", 1e-3),
        ("a.WAV", 8000, 1, "PCM_U8", 2e-2),
        ("a.flac", 48000, 2, "PCM_16", 1e-3),
        ("a.wav", 16000, 1, "DOUBLE", 1e-6),
        ("a.mp3", 22050, 1, None, 3e-2),
    ],
)
def test_rates_channels_and_formats_convert_to_the_same_sound(tmp_path, name, rate, channels, subtype, error):
    sound = read_sound(write_sound(tmp_path / name, np.tile(tone(1, rate)[:, None], channels), rate, subtype=subtype))
    assert abs(len(sound) - 16000) <= (800 if name.endswith("mp3") else 0)
    assert np.abs(sound[2000:14000] - tone()[2000:14000]).max() < error


@pytest.mark.parametrize("rate", [10, 25, 30, 50])
def test_any_frame_rate_becomes_25_and_keeps_time(tmp_path, rate):
    clock = [np.full((16, 16), round(100 * index / rate), np.uint8) for index in range(2 * rate)]
    shown = np.array([frame[0, 0] for frame in read_frames(write_video(tmp_path / "a.mp4", clock, rate=rate))]) / 100
    assert len(shown) == 50 and np.abs(shown - np.arange(50) / 25).max() <= 1 / min(rate, 25) + 0.01


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def test_what_cannot_be_used_is_listed_and_what_causes_nan_is_flagged(prepare, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 32000)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "junk.flac").write_text("<html>Not found</html>")
    reasons = {
        tmp_path / "empty.wav": "empty file",
        tmp_path / "junk.flac": "corrupt",
        tmp_path / "absent.wav": "not found",
        cut_in_half(write_sound(tmp_path / "cut.wav")): "truncated",
        cut_in_half(write_sound(tmp_path / "cut.flac", noise)): "truncated",
        cut_in_half(write_video(tmp_path / "cut.mp4", [GREY] * 50, noise)): "truncated",
        write_sound(tmp_path / "nan.wav", np.append(tone(), np.nan), subtype="FLOAT"): "non-finite",
        write_sound(tmp_path / "click.wav", tone(0.01)): "under the limit",
        write_sound(tmp_path / "long.flac", np.zeros(121 * 8000), 8000): "limit of 120 s",
        write_video(tmp_path / "mute.mp4", [GREY] * 25): "no sound track",
    }
    rows = [{"path": path, "id": path.name, "text": "x"} for path in reasons]
    wall = write_video(tmp_path / "wall.mp4", [GREY] * 25, tone())
    rows += [{"path": wall, "video": wall, "text": "x"}, {"path": write_sound(tmp_path / "untold.wav")}]
    reasons |= {wall: "no face", tmp_path / "untold.wav": "no transcript"}
    rows += [
        {"id": "silent", "path": write_sound(tmp_path / "silent.wav", np.zeros(16000)), "text": "x"},
        {"id": "noise", "path": write_sound(tmp_path / "a.wav"), "text": "{LG}"},
        {"id": "fits", "path": tmp_path / "a.wav", "text": "a" * 13 + "b"},
        {"id": "crowded", "path": tmp_path / "a.wav", "text": "a" * 14},
    ]
    summary = prepare(*manifest(tmp_path, rows), "--max-lost", 100)
    skipped = {entry["file"]: entry["reason"] for entry in summary["skipped"]}
    assert len(skipped) == len(reasons) == summary["splits"]["test"]["lost"]
    for path, reason in reasons.items():
        assert reason in skipped[str(path)]
    assert {entry["id"]: entry["reason"].split(":")[0] for entry in summary["flagged"]} == {
        "silent": "digital silence",
        "noise": "empty transcript",
        "crowded": "more labels than CTC has frames",
    }


def test_a_playlist_cannot_make_the_decoder_open_another_file(tmp_path):
    write_sound(tmp_path / "secret.wav")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile secret.wav\n")
    with pytest.raises(UnusableError):
        read_sound(tmp_path / "a.mp4")


def test_a_changed_file_is_prepared_again_and_missing_splits_come_from_train(prepare, tmp_path):
    rows = "".join(f"{write_sound(tmp_path / f'{number}.wav').name},x\n" for number in range(40))
    (tmp_path / "train.csv").write_text("path,text\n" + rows)
    first = prepare("manifest", tmp_path / "train.csv")
    assert [split["utterances"] for split in first["splits"].values()] == [36, 2, 2]
    assert first["held_out_from_train"] == ["validation", "test"]
    shards = len(list((tmp_path / "prepared").rglob("*.arrow")))
    write_sound(tmp_path / "7.wav", tone(2))
    assert prepare("manifest", tmp_path / "train.csv")["seconds"] == 41
    assert len(list((tmp_path / "prepared").rglob("*.arrow"))) == shards


def test_datasets_opens_the_prepared_folder(small_corpus):
    import datasets

    loaded, ours = datasets.load_from_disk(small_corpus), utterances(small_corpus)
    assert sum(map(len, loaded.values())) == len(ours) == 48
    row = loaded["test"][0]
    assert (row["text"], row["sound"], row["mouths"]) == (
        ours[row["id"]][1],
        ours[row["id"]][2].tolist(),
        ours[row["id"]][3].tobytes(),
    )


def test_synthetic_clips_are_the_same_in_any_order_vary_in_length_and_move_their_lips(small_corpus):
    prepared = utterances(small_corpus)
    for clip in synthetic.list_clips(48).clips[::-9]:
        assert np.array_equal(np.rint(clip.media.load().sound * 32768), prepared[clip.id][2])
    assert {len(row[2]) // 320 % 3 for row in prepared.values()} == {0, 1, 2}
    openings = {text: (synthetic.Spoken(0, text, "en-us").load().mouths < 40).sum((1, 2)).max() for text in ("r", "b")}
    assert openings["r"] > 2 * openings["b"], "the vowel of 'are' opens the mouth wider than that of 'bee'"


@pytest.mark.slow
def test_a_killed_prepare_leaves_no_summary_and_keeps_its_finished_shards(tmp_path):
    def command(out):
        return [sys.executable, "-m", "nanbench", "prepare", "synthetic", "--out", tmp_path / out, "--jobs", "2"]

    with subprocess.Popen(command("killed"), start_new_session=True) as process:
        while not (receipts := list(tmp_path.glob("killed/train/shard-*.json"))):
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    written = receipts[0].stat().st_mtime_ns
    assert not (tmp_path / "killed/summary.json").exists()
    for out in ("killed", "clean"):
        subprocess.run(command(out), check=True)
    assert receipts[0].stat().st_mtime_ns == written
    assert (tmp_path / "killed/summary.json").read_text() == (tmp_path / "clean/summary.json").read_text()
