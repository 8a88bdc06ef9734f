import json

import pytest
from scipy.stats import quantile_test

from nanbench.bench.analysis.speed import Speed, median_interval
from nanbench.bench.measuring import gpu_checks, gpu_tour, speed
from nanbench.cli import main

LIGHT = ["--seconds", 0, "--set", "batches.seconds=3"]


@pytest.fixture(autouse=True)
def _two_blocks(monkeypatch):
    monkeypatch.setattr(speed, "BLOCKS", 2)


@pytest.mark.parametrize("count", [6, 12, 31])
def test_the_interval_is_scipys_for_a_median(count):
    values = [1.1**number for number in range(count)]
    assert median_interval(values)[1:] == tuple(quantile_test(values).confidence_interval())


def test_a_side_that_takes_twice_as_long_on_a_drifting_clock_has_half_the_speed(
    cli, small_corpus, tmp_path, monkeypatch
):
    clock, update = [1.0], speed.Updater.update

    def costly(updater, *args):
        clock[0] += (1 + clock[0] / 1000) * (2 if updater.cell.variant == "fixed" else 1)
        return update(updater, *args)

    monkeypatch.setattr(speed.Updater, "update", costly)
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    assert "0.50 (0.50–0.50)" in cli(
        "speed", "avec_ao", "--data", small_corpus, "--out", tmp_path, *LIGHT, "--precisions", "fp32"
    )
    itself, fixed = Speed.read(tmp_path / "speed.json").timings
    assert (itself.ratio.value, fixed.ratio.value) == pytest.approx((1, 0.5), rel=1e-3)
    assert 16 * 0.5 < fixed.peak_memory_mb < 200, "weights, gradients and two moments of over half a million parameters"


def test_a_side_whose_updates_are_skipped_gets_no_speed(cli, tmp_path):
    arguments = ["--out", tmp_path, "--variants", "fixed", "reported", "--precisions", "fp16", "--seconds", 0]
    lines = cli("speed", "avec_ao", *arguments, "--set", "batches.seconds=2.978").splitlines()  # 149 frames
    assert ["not finite" in line for line in lines[-2:]] == [False, True]
    assert [timing.emulated for timing in Speed.read(tmp_path / "speed.json").timings] == [False, False]


@pytest.mark.slow
def test_the_gpu_command_goes_in_pieces_and_publish_takes_its_files(small_corpus, tmp_path, monkeypatch):
    import publish

    monkeypatch.setattr(gpu_checks, "recipe_files", lambda: ["avec_ao"])
    monkeypatch.setitem(gpu_tour._AVEC, "updates", 4)
    command = ["measure-gpu", "--data", str(small_corpus), "--out", str(tmp_path / "out"), "--minutes", "0"]
    command += ["--cpu", "--size", "tiny", "--seeds", "1", "--seconds", "0"]
    timed = gpu_tour.contestants
    monkeypatch.setattr(gpu_tour, "contestants", lambda *given: timed(*given)[:2])  # a CPU's half kernels are slow
    assert [main(command) for _ in range(8)] == [75] * 7 + [0], "the checks, four runs and two timings"
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results")
    publish.add(tmp_path / "out")
    assert [len(list(tmp_path.glob(f"results/{kind}/**/*.json"))) for kind in ("checks", "records", "speed")] == [
        1,
        4,
        1,
    ]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("results/records/**/*.json")]
    assert [(run["variant"], run["precision"]) for run in records if run["outcome"] == "diverged"] == [
        ("reported", "fp16")
    ]
