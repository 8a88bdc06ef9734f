"""A suite that is killed, or cannot write, ends with the tables of one that ran undisturbed."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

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
def test_kills_and_failed_writes_leave_the_same_tables(tmp_path):
    clean, rough = tmp_path / "clean", tmp_path / "rough"
    clean.mkdir()
    (clean / "suite.yaml").write_text(SUITE)
    started = time.monotonic()
    expected = tables(clean)
    seconds = time.monotonic() - started
    shutil.copytree(clean, rough, ignore=shutil.ignore_patterns("cells", "report"))

    def no_room_for_a_model():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    cramped = subprocess.run(COMMAND, cwd=rough, capture_output=True, text=True, preexec_fn=no_room_for_a_model)
    printed = cramped.stdout + cramped.stderr
    assert cramped.returncode and "File too large" in printed and "Traceback" not in printed

    moments = random.Random(0)
    for _ in range(3):
        with subprocess.Popen(COMMAND, cwd=rough, start_new_session=True) as process:
            try:
                process.wait(moments.uniform(0.05, 0.3) * seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
    assert tables(rough) == expected
