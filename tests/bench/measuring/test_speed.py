import pytest
from scipy.stats import quantile_test

from nanbench.bench.analysis.speed import Speed, median_interval
from nanbench.bench.measuring import speed

LIGHT = ["--seconds", 0, "--set", "batches.seconds=3"]


@pytest.fixture(autouse=True)
def _two_blocks(monkeypatch):
    monkeypatch.setattr(speed, "BLOCKS", 2)


@pytest.mark.parametrize("count", [6, 12, 31])
def test_the_interval_is_scipys_for_a_median(count):
    values = [1.1**number for number in range(count)]
    assert median_interval(values)[1:] == tuple(quantile_test(values).confidence_interval())


@pytest.mark.slow
def test_a_side_that_takes_twice_as_long_on_a_drifting_clock_has_half_the_speed(
    cli, small_corpus, tmp_path, monkeypatch
):
    clock, update = [1.0], speed.Updater.update

    def costly(updater, *args):
        clock[0] += (1 + clock[0] / 1000) * (2 if updater.spec.variant == "fixed" else 1)
        return update(updater, *args)

    monkeypatch.setattr(speed.Updater, "update", costly)
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    assert "0.50 (0.50–0.50)" in cli(
        "speed", "avec_ao", "--data", small_corpus, "--out", tmp_path, *LIGHT, "--precisions", "fp32"
    )
    itself, fixed = Speed.read(tmp_path / "speed.json").timings
    assert (itself.ratio.value, fixed.ratio.value) == pytest.approx((1, 0.5), rel=1e-3)
    assert 16 * 0.5 < fixed.peak_memory_mb < 200, "weights, gradients and two moments of over half a million parameters"


@pytest.mark.slow
def test_a_side_whose_updates_are_skipped_gets_no_speed(cli, tmp_path):
    arguments = ["--out", tmp_path, "--variants", "fixed", "reported", "--precisions", "fp16", "--seconds", 0]
    lines = cli("speed", "avec_ao", *arguments, "--set", "batches.seconds=2.978").splitlines()  # 149 frames
    assert ["not finite" in line for line in lines[-2:]] == [False, True]
    assert [timing.emulated for timing in Speed.read(tmp_path / "speed.json").timings] == [False, False]


def test_a_card_with_tf32_times_it_too_and_switches_it_for_each_side(tmp_path, monkeypatch):
    from nanbench.bench.measuring.speed import contestants, measure_speed
    from nanbench.bench.runtime import devices

    switched = []
    monkeypatch.setattr(devices, "has_tf32", lambda _: True)
    monkeypatch.setattr(devices, "set_gpu_arithmetic", lambda settings, _: switched.append(settings.tf32))
    specs = contestants("avec_ao", "quick", ["fixed"], [], {"batches.seconds": 1})
    assert [(spec.precision, spec.config.gpu.tf32) for spec in specs][2:] == [("fp16", False), ("fp32", True)]
    *_, speed = measure_speed([specs[0], specs[-1]], None, tmp_path / "speed.json", 0)
    assert [timing.precision for timing in speed.timings] == ["fp32", "tf32"]
    assert set(switched[-2:]) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w2v2_conformer", "speech2c", "mirgan"])
def test_a_trainer_that_stops_at_its_first_fault_takes_every_timed_step(recipe, tmp_path, monkeypatch):
    results = []
    update = speed.Updater.update

    def kept(*args):
        results.append(update(*args))
        return results[-1]

    monkeypatch.setattr(speed.Updater, "update", kept)
    specs = speed.contestants(recipe, "quick", ["reported"], ["fp32", "bf16", "fp16"], {"batches.seconds": 1})
    *_, timed = speed.measure_speed(specs, None, tmp_path / "speed.json", 0)
    assert [timing.finite for timing in timed.timings] == [True] * 3
    assert results and all(result.applied and result.gradient_norm > 0 for result in results)
