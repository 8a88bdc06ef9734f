import hashlib
import io
import random
import tarfile
import zipfile
from types import SimpleNamespace

import pytest
from loopback import serving

from nanbench.bench.corpora.archives import ARCHIVES
from nanbench.bench.corpora.extraction import extract
from nanbench.bench.corpora.fetching import Patience, fetch
from nanbench.errors import InputError

BODY = random.Random(0).randbytes(2**20)
SUM, HALF = hashlib.sha256(BODY).hexdigest(), 2**19
BRIEF = Patience(retries=2, timeout=1, first_pause=0)


@pytest.mark.parametrize(
    ("behaviours", "starts"),
    [
        (["cuts off"], [0, HALF]),
        (["stalls"], [0, HALF]),
        (["cuts off", "ignores ranges"], [0, HALF]),
        (["cuts off", "wrong range"], [0, HALF, 0]),
        (["cuts off", "wrong bytes"], [0, HALF, 0]),
        ([503, "cuts off", 503, 503], [0, 0, HALF, HALF, HALF]),
    ],
)
def test_a_download_survives_a_bad_server_and_resumes(tmp_path, behaviours, starts):
    with serving(BODY, behaviours) as (address, asked):
        fetch(f"{address}/a", tmp_path / "a", SUM, BRIEF)
    assert (tmp_path / "a").read_bytes() == BODY and asked == starts


@pytest.mark.parametrize(
    ("behaviours", "message"),
    [
        (["wrong bytes"] * 2, "the checksum is"),
        ([404], "answers 404"),
        ([503] * 3, "gave up"),
        ([{"Retry-After": "7200"}], "asks for a pause of 120 minutes"),
        (["huge"], "GB are free"),
    ],
)
def test_a_hopeless_download_says_why_and_leaves_no_archive(tmp_path, behaviours, message):
    with serving(BODY, behaviours) as (address, _), pytest.raises(InputError, match=message):
        fetch(f"{address}/a", tmp_path / "a", SUM, BRIEF)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("arrived", [1000, len(BODY)])
def test_a_later_run_goes_on_from_what_had_arrived(tmp_path, arrived):
    (tmp_path / ".a.partial").write_bytes(BODY[:arrived])
    with serving(BODY) as (address, asked):
        fetch(f"{address}/a", tmp_path / "a", hashlib.md5(BODY).hexdigest(), BRIEF)
    assert (tmp_path / "a").read_bytes() == BODY and asked == [arrived]


def test_a_servers_pause_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("nanbench.bench.corpora.fetching.time", SimpleNamespace(sleep=(pauses := []).append))
    with serving(BODY, [{"Retry-After": "90"}, {"Retry-After": "soon"}]) as (address, _):
        fetch(f"{address}/a", tmp_path / "a", SUM, BRIEF)
    assert pauses[0] == 90 and pauses[1] < 1


def test_grids_speaker_without_video_is_not_offered(cli, tmp_path):
    assert "no video of speaker 21" in cli("download", "grid", "s21", "--out", tmp_path, fails=True)


def tarred(name, kind=tarfile.REGTYPE):
    data, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    return data.getvalue()


def zipped(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, "contents")
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.tar.gz", lambda _: tarred("../outside"), "leads out"),
        ("a.tar.gz", lambda folder: tarred(f"{folder}/outside"), "leads out"),
        ("a.tar.gz", lambda _: tarred("link", tarfile.SYMTYPE), "is a link"),
        ("a.zip", lambda _: zipped("s1/../../outside"), "leads out"),
        ("a.zip", lambda _: zipped("a").replace(b"contents", b"CONTENTS"), "damaged"),
    ],
)
def test_extraction_stays_inside_its_folder(tmp_path, name, make, message):
    (tmp_path / name).write_bytes(make(tmp_path))
    with pytest.raises(InputError, match=message):
        extract(tmp_path / name, tmp_path / "part")
    assert {path.name for path in tmp_path.iterdir()} <= {name}


def test_the_command_uses_the_mirror_once_and_checks_the_known_sum(cli, tmp_path):
    body = tarred("LibriSpeech/test-clean/a.txt")
    with serving(body) as (address, asked):
        command = ["download", "librispeech", "test-clean", "--out", tmp_path, "--mirror", address]
        assert "the checksum is" in cli(*command, fails=True)
        for _ in range(2):
            cli(*command, "--checksum", hashlib.sha256(body).hexdigest())
        assert 'Did you mean "test-clean"' in cli(*command[:2], "test-claen", *command[3:], fails=True)
    assert len(asked) == 3 and (tmp_path / "test-clean/LibriSpeech/test-clean/a.txt").exists()


def test_librispeechs_addresses_and_sums_are_torchaudios():
    from torchaudio.datasets.librispeech import _CHECKSUMS

    ours = {f"{archive.site}/{archive.name}": archive.checksum for archive in ARCHIVES["librispeech"].values()}
    assert {url.replace("http:", "https:"): checksum for url, checksum in _CHECKSUMS.items()}.items() <= ours.items()
