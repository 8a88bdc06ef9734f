import json
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def prepare(cli, tmp_path, monkeypatch):
    """Returns the summary, or with `fails` the error. A thread stands in for the workers, which are slow to start."""
    monkeypatch.setattr("nanbench.bench.corpora.workers.ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor(1))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def run(*arguments, out="prepared", fails=False):
        printed = cli("prepare", *arguments, "--out", tmp_path / out, fails=fails)
        return printed if fails else json.loads((tmp_path / out / "summary.json").read_text())

    return run
