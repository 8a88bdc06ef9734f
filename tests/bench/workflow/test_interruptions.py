"""A suite that is killed, or cannot write, ends with the tables of one that ran undisturbed."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from own_files import MODEL, WORKFLOW, run, write_suite, write_toy

SUITE = """groups:
  - {corpus: synthetic, recipes: [avec_ao], precisions: [fp16],
     set: {updates: 8, batches.seconds: 4, decoding.utterances: 4, decoding.babble_db: []}}
"""
COMMAND = [sys.executable, "-m", "nanbench", "run", "--cores", "1", "--config", "suite=suite.yaml"]


def tables(folder):
    subprocess.run(COMMAND, cwd=folder, check=True)
    names = ("nan_incidence.csv", "wer.csv", "margins.csv", "causes.csv", "summary.txt")
    return {name: (folder / "out/report/suite" / name).read_text() for name in names}


@pytest.mark.slow
def test_failed_writes_leave_the_same_tables(tmp_path):
    clean, rough = tmp_path / "clean", tmp_path / "rough"
    clean.mkdir()
    (clean / "suite.yaml").write_text(SUITE)
    expected = tables(clean)
    shutil.copytree(clean, rough, ignore=shutil.ignore_patterns("cells", "report"))

    def no_room_for_a_model():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    cramped = subprocess.run(COMMAND, cwd=rough, capture_output=True, text=True, preexec_fn=no_room_for_a_model)
    printed = cramped.stdout + cramped.stderr
    assert cramped.returncode and "File too large" in printed and "Traceback" not in printed
    assert tables(rough) == expected


# Each pass notes its run's folder. The process then lingers, so that a kill often comes just after its record.
NOTING = "import atexit, sys, time\natexit.register(time.sleep, 0.7 * ('train' in sys.argv))\n" + MODEL.replace(
    'open("passes", "a").write("x")', 'open(sys.argv[sys.argv.index("--out") + 1] + "/passes", "a").write("x")'
)


def finished(folder):
    """Gives each finished run's results, and the count of the passes that were spent on it."""
    found = {}
    for path in folder.glob("out/cells/*/*/*/record.json"):
        record = json.loads(path.read_text())
        found[record["key"]] = record["curves"], record["scores"], path.with_name("passes").stat().st_size
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_kills_at_random_moments_leave_the_same_records_and_train_no_finished_run_again(tmp_path, kill):
    clean, rough = tmp_path / "clean", tmp_path / "rough"
    for folder in (clean, rough):
        write_toy(folder, NOTING)
        write_suite(folder, seeds=[0, 1])
    arguments = ["--config", "suite=s.yaml"]
    started = time.monotonic()
    run(clean, *arguments)
    seconds = time.monotonic() - started

    moments, seen = random.Random(int(kill)), {}
    for after_a_record in (False, True, False, True):
        with subprocess.Popen([*WORKFLOW, *arguments], cwd=rough, start_new_session=True) as process:
            deadline = time.monotonic() + (200 if after_a_record else moments.uniform(0.2, 0.6) * seconds)
            while process.poll() is None and time.monotonic() < deadline and len(finished(rough)) == len(seen):
                time.sleep(0.02)
            seen = finished(rough) | seen
            time.sleep(moments.uniform(0, 0.3))
            if process.poll() is None:
                os.killpg(process.pid, kill)
        assert {key: finished(rough).get(key) for key in seen} == seen
    run(rough, *arguments)
    assert finished(rough) == seen and len(seen) == 2
    assert {key: each[:2] for key, each in seen.items()} == {key: each[:2] for key, each in finished(clean).items()}
