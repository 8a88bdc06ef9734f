import json
import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_corpora():
    folder = Path(os.environ.get("NANBENCH_CORPORA", ROOT.parent / "shared" / "corpora"))
    if not (folder / "grid").is_dir():
        pytest.skip("needs real corpora: set NANBENCH_CORPORA to a folder with grid/, grid-originals/ and LibriSpeech/")
    return folder


@pytest.fixture(scope="session")
def common(tmp_path_factory, worker_id):
    """A folder that all test processes share."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session")
def small_corpus(common):
    from nanbench.bench.corpora.prepare import prepare
    from nanbench.bench.corpora.sources import synthetic

    folder = common / "small-corpus"
    with FileLock(common / "small-corpus.lock"):
        if not (folder / "summary.json").exists():
            prepare("synthetic", synthetic.list_clips(48), folder, jobs=1, max_lost=0)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a nanbench command in this process. Returns what it printed, or with `fails` its error."""
    from nanbench.cli import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture
def train(cli, small_corpus, tmp_path):
    """Trains a very short cell and returns its record."""

    def run(recipe, *arguments, out="run", updates=3, data=small_corpus):
        light = ["batches.seconds=4", "decoding.utterances=2", "decoding.babble_db=[]", "decoding.ode_steps=1"]
        sets = [part for setting in light for part in ("--set", setting)]
        cli("train", recipe, "--data", data, "--out", tmp_path / out, "--updates", updates, *sets, *arguments)
        return json.loads((tmp_path / out / "record.json").read_text(), parse_constant=pytest.fail)

    return run
