"""`measure-gpu`, with the CPU in the GPU's place."""

import json
import time

import publish
import pytest

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.home import RESULTS
from nanbench.bench.measuring import gpu_checks, gpu_tour, published_rows, speed
from nanbench.bench.measuring.side_by_side import Task, run_side_by_side
from nanbench.bench.records import published_records
from nanbench.cli import main


def test_it_begins_with_the_late_failure_and_gives_every_row_three_seeds_before_any_gets_more():
    specs = published_rows.published_runs(PRECISIONS, seeds=5)
    assert {(spec.recipe, spec.stress > 1, spec.seed) for spec in specs[:5]} == {("w2v2_conformer", True, 0)}
    assert all(("grid", spec.key) in published_records(RESULTS / "records") for spec in specs[:5])
    later = [spec.seed >= 3 for spec in specs]
    assert later == sorted(later) and not {"avec_vo", "avec_av", "mirgan"} & {spec.recipe for spec in specs}


def test_a_task_that_fails_costs_only_those_that_need_it(tmp_path):
    broken = Task(["no-such-command"], tmp_path / "a/result")
    dependent = Task(["list"], tmp_path / "b/result", needs=broken)
    (said,) = run_side_by_side([broken, dependent], 2, time.monotonic() + 100)
    assert "status 2" in said and not (broken.is_waiting or dependent.is_waiting or dependent.log.exists())


@pytest.mark.slow
def test_it_goes_in_pieces_and_publish_takes_its_files(small_corpus, tmp_path, monkeypatch):
    def made():
        return [len(list((tmp_path / "out").rglob(name))) for name in ("gpu-checks.json", "speed.json", "record.json")]

    runs, timed = published_rows.published_runs, gpu_tour.contestants
    monkeypatch.setattr(speed, "BLOCKS", 2)
    monkeypatch.setattr(gpu_checks, "recipe_files", lambda: ["avec_ao"])
    monkeypatch.setattr(published_rows, "published_runs", lambda _, seeds: runs(("fp16",), seeds))
    monkeypatch.setattr(gpu_tour, "contestants", lambda *given: timed(*given)[:2])  # a CPU's half kernels are slow
    command = ["measure-gpu", "--data", str(small_corpus), "--out", str(tmp_path / "out")]
    command += ["--cpu", "--size", "tiny", "--seeds", "1", "--seconds", "0", "--training-minutes", "0.001"]
    assert (main([*command, "--minutes", "0"]), made()) == (75, [1, 0, 0])
    assert (main([*command, "--minutes", "0.02"]), made()) == (75, [1, 1, 0]), "the runs gave way to a timing"
    assert (main(command), made()) == (0, [1, 1, 2])
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results")
    publish.add(tmp_path / "out")
    counts = [len(list(tmp_path.glob(f"results/{kind}/**/*.json"))) for kind in ("checks", "records", "speed")]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("results/records/**/*.json")]
    assert counts == [1, 2, 1] and [run["variant"] for run in records if run["outcome"] == "diverged"] == ["reported"]
