"""The rules behind the tables, on records that are made up to sit on either side of each."""

import pytest
from made_up_records import BASE, run, scored, seeds, speed, timing
from scipy import stats

from nanbench.bench.analysis.memory import Footprint, Memory, MethodCheck
from nanbench.bench.analysis.pretraining_sweeps import chosen_rate
from nanbench.bench.analysis.speed import pace_text
from nanbench.bench.analysis.statistics import Difference, wilson_interval, with_holms_correction
from nanbench.bench.analysis.sweeps import hard_stress
from nanbench.bench.records import Record
from nanbench.bench.report.words import rate_text


@pytest.mark.parametrize(
    ("failures", "runs", "expected"), [(0, 3, (0, 56.2)), (0, 10, (0, 27.8)), (5, 10, (23.7, 76.3))]
)
def test_wilson_intervals_match_published_values(failures, runs, expected):
    assert wilson_interval(failures, runs) == pytest.approx(expected, abs=0.06)


def test_each_run_has_one_of_three_outcomes(lines):
    found = lines("main", *seeds("reported", "fp16", 50, 51, None), run(seed=3, scores=[], outcome="stalled"))
    assert [(line["outcome"], line["wer"]) for line in found] == [
        ("trained", "50"),
        ("collapsed", "51"),
        ("nan", ""),
        ("collapsed", ""),
    ]
    assert {"recipe", "corpus", "workload", "variant", "precision", "seed", "outcome", "wer", "key"} <= set(found[0])


def test_a_collapse_is_judged_by_the_systems_own_nominal_wer_in_fp32(lines):
    nominal = seeds("reported", "fp32", 58, 60, 70)
    other_system = run(precision="fp32", recipe="avec_vo", wer=2)
    found = lines("main", *nominal, other_system, *seeds("reported", "fp16", 80, 81, stress=9))
    assert [line["outcome"] for line in found if line["workload"] == "hard"] == ["trained", "collapsed"]


def test_a_system_that_hears_nothing_has_collapsed_even_in_fp32(lines):
    assert [line["outcome"] for line in lines("main", run(precision="fp32", wer=100))] == ["collapsed"]


def test_a_failure_is_the_precisions_only_if_the_same_seed_trains_in_fp32(lines):
    twins = seeds("reported", "fp32", 10, 95, 10, stress=9)
    found = lines("main", *twins, *seeds("reported", "fp16", None, None, 10, None, stress=9, reason="the floor"))
    assert [(line["due_to_precision"], line["nan_ending"]) for line in found if line["precision"] == "fp16"] == [
        ("True", "the floor"),
        ("False", "the floor"),
        ("", ""),
        ("", "the floor"),
    ]


@pytest.mark.parametrize(
    ("changes", "protocol"),
    [
        ({"reason": "the loss scale reached its floor"}, "3"),
        ({"reason": "the buffer norm.running_var is not finite"}, "2"),
        ({"precision": "bf16", "skipped_updates": 9}, "3"),
        ({"precision": "bf16", "skipped_updates": 9, "config": BASE["config"] | {"system": "mirgan"}}, "2"),
    ],
)
def test_an_earlier_record_stands_under_protocol_3_unless_that_would_end_it_otherwise(lines, changes, protocol):
    assert [line["protocol"] for line in lines("main", run(wer=None, protocol=2) | changes)] == [protocol]


def test_holms_correction_gives_the_textbooks_values():
    raw = {name: Difference(1, 0, 2, 5, p) for name, p in zip("abcd", (0.01, 0.04, 0.03, 0.005), strict=True)}
    corrected = with_holms_correction(raw)
    assert [each.p_value for each in corrected.values()] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [each.is_shown for each in corrected.values()] == [True, False, False, True]


def test_seeds_pool_and_a_repeated_record_counts_once(lines):
    (line,) = lines("nan_incidence", run(), *seeds("reported", "fp16", 20, 90, None))
    assert [line[name] for name in ("runs", "nan", "collapsed", "trained")] == ["3", "1", "1", "1"]


@pytest.mark.parametrize(
    "other",
    [
        {"hardware": "H100"},
        {"protocol": 99},
        {"settings_key": "x"},
        {"stress": 30},
        {"budget": 7},
        {"recipe": "avec_av"},
    ],
)
def test_unlike_runs_are_never_pooled(lines, other):
    assert [line["runs"] for line in lines("nan_incidence", run(), run(seed=1, **other))] == ["1", "1"]


def test_runs_of_two_releases_on_the_same_data_share_a_row(lines):
    later = run(seed=1, data=BASE["data"] | {"sound": "its sound alone"})
    assert [line["runs"] for line in lines("nan_incidence", run(), later)] == ["2"]


def test_a_gpu_record_that_does_not_say_its_switches_stands_apart(lines):
    found = lines("main", run(hardware="H100"), run(hardware="H100", seed=1, gpu={"tf32_products": False}))
    assert [line["hardware"] for line in found] == ["H100", "H100, with torch's default shortcuts"]


def test_cpus_share_outcomes_but_never_a_speed(lines):
    both = [run(precision="fp32", hardware="A, 1 thread"), run(precision="fp32", seed=1, hardware="B, 1 thread")]
    assert [len(lines(name, *both)) for name in ("nan_incidence", "throughput")] == [1, 2]


def test_a_run_that_stands_for_its_twin_fills_both_cells_under_one_key(lines):
    found = lines("main", run(precision="fp32", stands_for=["fixed"]))
    assert [(line["variant"], line["key"]) for line in found] == [
        ("reported", "reported-fp32-0"),
        ("fixed", "reported-fp32-0"),
    ]


@pytest.mark.parametrize(("fixed", "is_shown"), [((10, 21, 29), "True"), ((10, 35, 29), "False")])
def test_two_cells_are_compared_by_the_paired_t_interval(lines, fixed, is_shown):
    reported = (20, 30, 40)
    (line,) = lines("differences", *seeds("reported", "fp16", *reported, None), *seeds("fixed", "fp16", *fixed, 5))
    expected = stats.ttest_rel(fixed, reported).confidence_interval()
    assert (float(line["low"]), float(line["high"])) == pytest.approx(expected, rel=1e-4)
    assert float(line["p_value"]) == pytest.approx(stats.ttest_rel(fixed, reported).pvalue, rel=1e-4)
    assert (line["pairs"], line["shown"]) == ("3", is_shown)


def test_a_greedy_wer_is_never_compared_with_a_joint_searchs(lines):
    greedy = seeds("fixed", "fp16", 1, 1, scores=scored(1, reading="greedy"))
    assert lines("differences", *seeds("reported", "fp16", 20, 21), *greedy) == []


def test_remedies_rank_by_training_then_by_staying_finite_then_by_wer(lines):
    wers = {"a": (None, None), "b": (90, 90), "c": (30, 30), "d": (10, 10), "e": (5, None)}
    found = lines("remedies", *(each for name, some in wers.items() for each in seeds(name, "fp16", *some)))
    assert [line["variant"] for line in found] == list("dceba")


def test_a_remedys_cost_counts_its_larger_batch_and_needs_an_idle_machine_with_half_arithmetic(lines, tmp_path):
    (tmp_path / "records").mkdir()
    timings = [timing("reported", "bf16", 1), timing("a", "bf16", 0.8), timing("b", "bf16", 0.5, other_busy_cores=1)]
    timings.append(timing("c", "bf16", 2, native=False))
    speed(*timings).write(tmp_path / "records/speed.json")
    larger = BASE["config"] | {"batches": BASE["config"]["batches"] | {"enlarge": 2}}
    found = lines("remedies", run(), run("a", config=larger), run("b"), run("c"))
    assert {line["variant"]: line["time"] for line in found} == {"reported": "", "a": "2.5", "b": "", "c": ""}
    assert {line["timed_on"] for line in found} == {"", speed(*timings).hardware}


def test_throughput_is_the_baselines_speed_times_each_ratio_beside_the_papers_memory(lines, tmp_path):
    (tmp_path / "records").mkdir()
    timings = [timing("reported", "fp32", 1.02), timing("fixed", "fp16", 3, audio_seconds_per_second=99)]
    timings.append(timing("reported", "fp16", 0.1, native=False))
    speed(*timings, timing("fixed", "bf16", 0.3, emulated=True)).write(tmp_path / "records/speed.json")
    footprints, check = (
        [Footprint(variant="fixed", precision="fp16", peak_memory_gb=7)],
        MethodCheck(size="tiny", counted_mb=1, measured_mb=1),
    )
    about = {"recipe": BASE["recipe"], "size": "paper", "overrides": {}, "versions": {}, "commit": None}
    Memory(**about, footprints=footprints, check=check).write(tmp_path / "records/memory.json")
    found = [
        [line[name] for name in ("variant", "precision", "speech_per_second", "paper_memory_gb")]
        for line in lines("throughput", run())
    ]
    assert found == [["reported", "fp32", "50", ""], ["reported", "fp16", "", ""], ["fixed", "fp16", "150", "7"]]


def test_an_emulated_runs_speed_is_no_throughput(lines):
    assert [line["precision"] for line in lines("throughput", run(emulated=True), run(precision="fp32"))] == ["fp32"]


@pytest.mark.parametrize(
    ("rungs", "hard"),
    [
        ({2: (5, 5), 3: (20, 15), 4: (5, 21)}, 3),
        ({2: (5, 5), 3: (None, 5), 4: (5, 5)}, 2),
        ({2: (21, 5), 3: (5, 5)}, None),
    ],
)
def test_hard_is_the_highest_peak_at_which_every_fp32_seed_is_within_ten_points(rungs, hard):
    def swept(precision, stress, wer):
        scores = {} if wer is None else {"scores": scored(wer, "validation")}
        return Record(**BASE | run(precision=precision, wer=wer, stress=stress, config={"sweep": True}) | scores)

    runs = [swept("fp32", stress, wer) for stress, wers in (rungs | {1: (8, 12)}).items() for wer in wers]
    assert hard_stress(runs) == hard_stress([*runs, swept("fp16", 2, None)]) == hard


def test_a_sweep_stays_out_of_the_three_tables(lines):
    swept = run(seed=100, config=BASE["config"] | {"sweep": True}, scores=scored(30, "validation"))
    assert [[line["seed"] for line in lines(name, run(), swept)] for name in ("main", "sweep")] == [["0"], ["100"]]


def pretrained(rate, loss, seed=100, precision="fp32"):
    """Guessing has a loss of 3. A loss of None is a NaN."""
    stage = {"share": 0.75, "optimiser": {"learning_rate": rate, "rate_factor": 1}}
    config = BASE["config"] | {"sweep": True, "pretraining": stage, "stop_at": 74}
    held_out = {"loss": loss, "baseline": "guessing", "baseline_loss": 3, "pretraining": True}
    names = {"key": f"{rate}-{seed}-{precision}", "size": "pretraining", "stress": 1}
    return run("reported", precision, seed, loss and 0, config=config, held_out=held_out, scores=[], **names)


@pytest.mark.parametrize(
    ("losses", "chosen"),
    [
        ({0.1: [1.5], 0.2: [1.0], 0.4: [1.19], 0.8: [1.21]}, 0.4),
        ({0.1: [1.0, 1.1], 0.2: [1.1, 1.3], 0.4: [1.1, None]}, 0.1),
        ({0.1: [3.1], 0.2: [None]}, None),
    ],
)
def test_pretraining_has_the_highest_rate_within_a_tenth_of_the_way_from_the_best_loss_to_guessing(losses, chosen):
    runs = [pretrained(rate, loss, seed) for rate, some in losses.items() for seed, loss in enumerate(some)]
    in_fp16 = pretrained(1.6, 0.1, precision="fp16")
    assert chosen_rate([Record(**BASE | each) for each in (*runs, in_fp16)]) == chosen


def test_pretraining_has_a_workload_and_a_sweep_of_its_own(lines):
    runs = run(size="pretraining", stress=1), pretrained(0.1, 1.5)
    assert [line["workload"] for line in lines("main", *runs)] == ["pretraining"]
    assert [(line["rate"], line["held_out_loss"]) for line in lines("pretraining_sweep", *runs)] == [("0.1", "1.5")]
    assert lines("sweep", *runs) == []


def test_a_rate_is_not_rounded_to_another_rate():
    assert [rate_text(rate) for rate in (2e-5, 2.5e-5, 0.00125, 0.011)] == ["2e-5", "2.5e-5", "1.25e-3", "1.1e-2"]


def test_a_slow_speed_keeps_two_digits():
    assert [pace_text(speed) for speed in (0.0712, 1.0, 9.97, 345.2)] == ["0.071", "1.0", "10", "345"]


def test_a_sweep_that_has_no_runs_any_more_leaves_no_file_behind(report):
    assert "pretraining_sweep.csv" in report(pretrained(0.1, 1.5))
    assert "pretraining_sweep.csv" not in report(run())
