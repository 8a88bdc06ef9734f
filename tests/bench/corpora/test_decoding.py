import os

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import Crashing, encode_sound, tone, utterances, write_sound, write_video

from nanbench.bench.corpora import decoding
from nanbench.bench.corpora.clip import Clip, Listing, UnusableError
from nanbench.bench.corpora.decoding import read_sound
from nanbench.bench.corpora.frames import read_frames
from nanbench.bench.corpora.prepare import prepare as prepare_listing

NOISE = np.random.default_rng(0).normal(0, 0.1, 6 * 16000)
BY_LIBSNDFILE = {
    "sph": {"format": "NIST"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "gsm.wav": {"subtype": "GSM610"},
}
BY_FFMPEG = {"webm": "libopus", "m4a": "aac", "mka": "flac"}
KINDS = [*BY_LIBSNDFILE, *BY_FFMPEG, "wav", "aiff", "rf64", "w64", "au", "flac", "ogg", "mp3"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp("sound") / f"a.{kind}" for kind in KINDS}
    return {
        kind: encode_sound(path, NOISE, BY_FFMPEG[kind])
        if kind in BY_FFMPEG
        else write_sound(path, NOISE, **BY_LIBSNDFILE.get(kind, {}))
        for kind, path in paths.items()
    }


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(share=st.floats(0.05, 0.85))
def test_a_whole_file_is_read_and_one_that_is_cut_anywhere_is_not(files, kind, share):
    data = files[kind].read_bytes()
    assert len(read_sound(data)) == pytest.approx(len(NOISE), abs=2048)
    with pytest.raises(UnusableError, match="truncated"):
        read_sound(data[: int(len(data) * share)])


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "options"),
    [
        ("mp3", "libmp3lame", 16000, {"write_xing": "0"}),
        ("mp3", "libmp3lame", 44100, {"write_xing": "0", "id3v2_version": "0"}),
        ("webm", "libopus", 48000, {"live": "1"}),
        ("adts", "aac", 16000, {}),
    ],
)
def test_a_stream_that_states_no_length_is_seen_to_be_cut_inside_a_frame(tmp_path, kind, codec, rate, options):
    with av.open(str(path := tmp_path / f"a.{kind}"), "w", kind, options=options) as file:
        stream = file.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.resize(NOISE, (1, 3 * rate)).astype("f4"), "fltp", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(str(path)) as file:
        middles = [packet.pos + packet.size // 2 for packet in file.demux() if packet.size > 20]
    data = path.read_bytes()
    assert len(read_sound(data)) == pytest.approx(48000, abs=3000)
    for cut in middles[5::9]:
        with pytest.raises(UnusableError, match="truncated"):
            read_sound(data[:cut])


def test_gsm_is_what_libsndfile_decodes(files):
    expected = soundfile.read(files["gsm.wav"], dtype="float32")[0]
    assert np.array_equal(read_sound(files["gsm.wav"], (1.0, 2.5)), expected[16000:40000])


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    path = write_sound(tmp_path / "a.wav", np.stack([tone(), -0.99 * tone()], 1), subtype="FLOAT")
    assert np.allclose(read_sound(path), tone(), atol=1e-6)


@pytest.mark.parametrize("kind", ["mp3", "opus", "m4a", "gsm.wav"])
def test_segments_are_slices_of_the_whole_from_one_pass(files, kind, prepare, tmp_path, monkeypatch):
    whole, passes, stream = read_sound(files[kind]), [], decoding._Stream
    monkeypatch.setattr(decoding, "_Stream", lambda *arguments: passes.append(1) or stream(*arguments))
    spans = {"a": (4, 5.5), "b": (0, 1), "c": (0.5, 3), "d": (1, 2), "e": (5, 9)}
    rows = [f"{name},{files[kind]},x,{start},{end}" for name, (start, end) in spans.items()]
    (tmp_path / "m.csv").write_text("\n".join(["id,path,text,start,end", *rows]))
    (skipped,) = prepare("manifest", tmp_path / "m.csv")["skipped"]
    assert "runs past the recording's end" in skipped["reason"] and len(passes) == 1
    for name, (_, _, sound, _) in utterances(tmp_path / "prepared").items():
        first, last = (round(16000 * seconds) for seconds in spans[name])
        # Opus is decoded at 48 kHz, and a segment's edges are resampled without their neighbours.
        assert np.abs(sound - 32768 * whole[first:last])[100:-100].max() < 2
    assert not (tmp_path / "prepared/.cuttings").exists()


def test_a_late_segment_of_a_video_has_its_own_frames(tmp_path):
    frames = [np.full((16, 16), number % 251, np.uint8) for number in range(400)]
    path = write_video(tmp_path / "a.mp4", frames)
    with av.open(str(path)) as container:
        assert sum(packet.is_keyframe for packet in container.demux()) > 1
    assert np.array_equal(read_frames(path, (13.0, 14.0)), frames[325:350])


def test_no_odd_file_or_name_ends_prepare(prepare, tmp_path):
    write_sound(tmp_path / "good.wav")
    write_sound(tmp_path / "fast.wav", tone(), 2_000_000_000 // 2)
    (tmp_path / "bare.raw").write_bytes(bytes(range(256)) * 9)
    os.mkfifo(tmp_path / "pipe.wav")
    names = ["good.wav", "fast.wav", "bare.raw", "pipe.wav", "x" * 300, "\\ud800.wav", "a\\u0000.wav"]
    (tmp_path / "m.jsonl").write_text("".join(f'{{"path": "{name}", "text": "x"}}\n' for name in names))
    summary = prepare("manifest", tmp_path / "m.jsonl", "--max-lost", 100)
    reasons = " / ".join(entry["reason"] for entry in summary["skipped"])
    assert (summary["utterances"], len(summary["skipped"])) == (1, 6)
    assert all(cause in reasons for cause in ("sample rate", "pipe", "Unicode", "name too long")), reasons


def test_a_clip_that_crashes_its_decoder_is_listed(tmp_path):
    clips = [Clip(str(number), "x", "test", Crashing(str(number))) for number in range(6)]
    summary = prepare_listing("odd", Listing(clips), tmp_path, jobs=1, max_lost=20)
    assert [(entry["file"], "crashed" in entry["reason"]) for entry in summary["skipped"]] == [("3", True)]


@pytest.mark.parametrize("damaged", ["*.arrow", "shard-*.json"])
def test_preparing_again_mends_a_damaged_shard(prepare, tmp_path, damaged):
    write_sound(tmp_path / "a.wav")
    (tmp_path / "test.csv").write_text("path,text\na.wav,x\n")
    prepare("manifest", tmp_path / "test.csv")
    (path,) = tmp_path.glob(f"prepared/test/{damaged}")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    prepare("manifest", tmp_path / "test.csv")
    assert path.read_bytes() == whole
