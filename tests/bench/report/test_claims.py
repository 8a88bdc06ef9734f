"""What the published pages say in their own words, held to the published records."""

import pytest
from evidence import Evidence
from publish import RESULTS
from real_size import bf16_true_runs
from scaling import REPORTERS_FAILURE, Scaling
from scaling_law import first_overflow

from nanbench.bench.analysis.comparisons import comparisons
from nanbench.bench.analysis.grouping import SIX_ARMS
from nanbench.bench.analysis.outcomes import Outcome, mostly, outcome_of, outcomes, wer_of
from nanbench.bench.analysis.pretraining_sweeps import chosen_rate, rate_of
from nanbench.bench.analysis.ranking import rankings
from nanbench.bench.analysis.statistics import wers
from nanbench.bench.analysis.sweeps import deciding_runs, hard_stress, highest_good_wer
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.report.pretrained import Arm
from nanbench.bench.report.words import origins
from nanbench.bench.workflow.plan import Plan


@pytest.fixture(scope="module")
def evidence():
    return Evidence.read(RESULTS)


@pytest.mark.parametrize(
    ("recipe", "workload", "places"),
    [
        ("avec_ao", "nominal", ["an in-place sum in the attention"]),
        ("w2v2_conformer", "hard", ["the attention"]),
    ],
)
def test_each_system_fails_where_it_is_said_to_and_trains_with_its_fix(evidence, recipe, workload, places):
    reported, fixed = (evidence.runs(recipe, workload, variant, "fp16") for variant in ("reported", "fixed"))
    assert mostly(Outcome.NAN, reported) and mostly(Outcome.TRAINED, fixed)
    assert all(place in origins(reported) for place in places)


def test_every_grid_row_is_on_the_corpus_as_distributed(evidence):
    runs = [run for run in evidence.emulated.runs if run.corpus == "grid"]
    assert runs and all(run.data.fingerprint.startswith("f4612a") for run in runs)


def test_every_nominal_and_hard_row_has_all_six_cells(evidence):
    rows = [row for row in evidence.emulated.rows if row.workload.name in ("nominal", "hard") and not row.settings]
    assert len(rows) == 9 + 3
    for row in rows:
        fewest_seeds = min(len(row.at(*arm)) for arm in SIX_ARMS)
        assert fewest_seeds >= (5 if row.workload.name == "hard" else 3)


def test_mirgan_fails_only_with_gradient_clipping(evidence):
    plain, clipped = (evidence.runs("mirgan", "nominal", variant, "fp16") for variant in ("reported", "clip"))
    assert outcomes(plain) == {Outcome.TRAINED: 3} and mostly(Outcome.NAN, clipped)
    assert origins(clipped) == "the gradient of a logarithm in the discriminator"
    assert outcomes(evidence.runs("mirgan", "nominal", "clip", "fp32")) == {Outcome.NAN: 3}


def test_mirgans_fix_trains_with_the_clipping_under_which_reported_fails(evidence):
    (row,) = (row for row in evidence.rows("mirgan") if row.settings == {"optimiser.clip": 10})
    assert outcomes(row.at("fixed", "fp16")) == {Outcome.TRAINED: 3}


def test_mirgans_fix_scores_worse_in_fp16_only_by_the_narrower_correction(evidence):
    (ranking,) = rankings(evidence.rows("mirgan"))
    place = next(place for place, trial in enumerate(ranking.trials) if trial.arm == ("reported", "fp16"))
    narrow = ranking.against_the_fix()[place]
    assert narrow.is_shown and -3 < narrow.mean < 0
    shown = [row for row, *_, difference in comparisons(evidence.emulated.rows) if difference.is_shown]
    assert "mirgan" not in {row.workload.recipe for row in shown}


@pytest.mark.parametrize(
    ("recipe", "workload", "seeds"),
    [
        ("speech2c", "nominal", 3),
        ("speech2c", "hard", 5),
        ("speech2c", "pretraining", 3),
        ("w2v2_conformer", "pretraining", 3),
        ("voicebox", "nominal", 3),
        ("mirgan", "long", 1),
    ],
)
def test_a_failure_that_is_said_not_to_be_reproduced_is_not(evidence, recipe, workload, seeds):
    assert outcomes(evidence.runs(recipe, workload, "reported", "fp16")) == {Outcome.TRAINED: seeds}


@pytest.mark.parametrize("recipe", ["speech2c", "w2v2_conformer"])
def test_pretraining_makes_the_wer_worse_in_fp32(evidence, recipe):
    plain, pretrained = (wers(evidence.runs(recipe, name, "reported", "fp32")) for name in ("nominal", "pretraining"))
    assert max(plain) < min(pretrained)


def test_speech2c_trains_worse_in_fp32_long_before_a_score_nears_the_limit(evidence):
    sweep = [run for run in evidence.emulated.sweep if run.recipe == "speech2c"]
    (too_high,) = (run for run in deciding_runs(sweep) if run.stress == 4)
    assert too_high.peaks["attention_score"] < 65_504 / 10
    assert wer_of(too_high) > highest_good_wer(sweep)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_hard_seed_of_speech2c_has_a_weak_decoder_in_each_precision(evidence, precision):
    runs = evidence.runs("speech2c", "hard", "reported", precision)
    (weak,) = (run for run in runs if wer_of(run) > 5)
    by_reading = {score.reading: score.wer for score in weak.scores if score.split == "test"}
    assert by_reading["decoder"] > 3 * by_reading["greedy"]


@pytest.mark.parametrize("remedy", ["clip_asr", "large_batch_asr", "scale_first", "fp32_batch_norm"])
def test_a_remedy_that_lets_the_scores_overflow_ends_in_nan(evidence, remedy):
    assert outcomes(evidence.runs("w2v2_conformer", "hard", remedy, "fp16")) == {Outcome.NAN: 3}


@pytest.mark.parametrize("remedy", ["fp32_scores", "qk_norm", "logit_clip", "watch_mend"])
def test_a_remedy_for_the_scores_alone_trains_on_and_saves_a_model_that_recognises_nothing(evidence, remedy):
    runs = evidence.runs("w2v2_conformer", "hard", remedy, "fp16")
    assert outcomes(runs) == {Outcome.COLLAPSED: 3} and min(wers(runs)) > 99
    assert all(run.final_loss < run.curves["loss"][0] / 100 for run in runs)


def test_at_the_hard_rate_fp32_trains_fp16_ends_at_the_scales_floor_and_bf16_collapses(evidence):
    fp32, bf16, fp16 = (evidence.runs("w2v2_conformer", "hard", "reported", name) for name in ("fp32", "bf16", "fp16"))
    assert outcomes(fp32) == {Outcome.TRAINED: 5}
    assert [run.reason for run in fp16] == ["the loss scale reached its floor"] * 5
    assert not outcomes(bf16)[Outcome.NAN] and mostly(Outcome.COLLAPSED, bf16)
    assert outcomes(evidence.runs("w2v2_conformer", "hard", "fixed", "bf16")) == {Outcome.TRAINED: 5}


@pytest.mark.parametrize(("stress", "in_bf16"), [(21, Outcome.TRAINED), (42, Outcome.COLLAPSED)])
def test_half_precision_harms_the_conformer_at_the_neighbouring_rates_too(evidence, stress, in_bf16):
    wanted = ("w2v2_conformer", stress, 100)
    runs = {run.precision: run for run in evidence.emulated.sweep if (run.recipe, run.stress, run.seed) == wanted}
    assert runs["fp16"].ended_in_nan and outcome_of(runs["bf16"]) is in_bf16
    assert wer_of(runs["bf16"]) > wer_of(runs["fp32"])


def test_in_bf16_the_scores_alone_win_the_conformers_wer_back(evidence):
    scores, norms = (
        evidence.runs("w2v2_conformer", "hard", name, "bf16") for name in ("fp32_scores", "fp32_batch_norm")
    )
    assert (outcomes(scores), outcomes(norms)) == ({Outcome.TRAINED: 3}, {Outcome.COLLAPSED: 3})
    assert max(wers(scores)) < max(wers(evidence.runs("w2v2_conformer", "hard", "reported", "fp32")))


def test_the_conformers_fix_leaves_one_nan_in_a_feed_forward_block(evidence):
    fixed = evidence.runs("w2v2_conformer", "hard", "fixed", "fp16")
    assert outcomes(fixed) == {Outcome.TRAINED: 4, Outcome.NAN: 1}
    assert origins(fixed) == "a linear layer in a feed-forward block"


def test_voicebox_overflows_in_its_feed_forward_and_its_fix_only_delays_that(evidence):
    reported, fixed = (evidence.runs("voicebox", "hard", variant, "fp16") for variant in ("reported", "fixed"))
    assert (outcomes(reported), outcomes(fixed)) == ({Outcome.NAN: 5}, {Outcome.NAN: 5})
    assert all(run.has_learned and run.diagnosis.module.endswith(".project") for run in reported)
    assert max(run.updates for run in reported) < min(run.updates for run in fixed)


@pytest.mark.parametrize("remedy", ["usual_factor", "fp32_branches", "clip", "no_qk_norm"])
def test_no_single_remedy_saves_voicebox_in_fp16(evidence, remedy):
    assert outcomes(evidence.runs("voicebox", "hard", remedy, "fp16")) == {Outcome.NAN: 3}


def has_run_away(run):
    losses = [loss for _, loss in run.held_out_curve[1:]]
    peak = losses.index(max(losses))
    return any(losses[peak] > 2 * earlier and min(losses[peak:]) > earlier for earlier in losses[:peak])


def test_voiceboxs_hard_rate_is_unsteady_without_fp16_too(evidence):
    expected = {("reported", "fp32"): 2, ("reported", "bf16"): 3, ("fixed", "fp32"): 5, ("fixed", "bf16"): 3}
    cells = {arm: evidence.runs("voicebox", "hard", *arm) for arm in expected}
    assert {arm: sum(map(has_run_away, runs)) for arm, runs in cells.items()} == expected
    assert all(outcomes(runs) == {Outcome.TRAINED: 5} for runs in cells.values())
    (too_high,) = (run for run in evidence.emulated.sweep if (run.recipe, run.stress) == ("voicebox", 16))
    assert not too_high.has_learned and 35 < wer_of(too_high) < 45


def test_below_voiceboxs_hard_rate_fp32_is_steady_and_fp16_still_fails(evidence):
    below = [run for run in evidence.emulated.sweep if (run.recipe, run.stress) == ("voicebox", 8)]
    fp32, fp16 = ([run for run in below if run.precision == name] for name in ("fp32", "fp16"))
    assert [run.ended_in_nan for run in fp16] == [True, True]
    assert [run.seed for run in fp32] == [run.seed for run in fp16]
    assert all(run.span.is_learned(loss) for run in fp32 for _, loss in run.held_out_curve[1:])


@pytest.mark.parametrize("recipe", ["speech2c", "voicebox", "w2v2_conformer"])
def test_the_hard_rate_is_the_one_that_its_sweep_chooses_and_fp32_trains_there(evidence, recipe):
    fp32, fp16 = (evidence.runs(recipe, "hard", "reported", name) for name in ("fp32", "fp16"))
    assert outcomes(fp32) == {Outcome.TRAINED: 5}
    sweep = [run for run in evidence.emulated.sweep if run.recipe == recipe]
    assert {run.stress for run in fp32} == {run.stress for run in fp16} == {hard_stress(sweep)}


@pytest.mark.parametrize("recipe", ["speech2c", "w2v2_conformer"])
def test_the_pretraining_rate_is_the_one_that_its_sweep_chooses(evidence, recipe):
    section = evidence.emulated
    rates = set(map(rate_of, evidence.runs(recipe, "pretraining", "reported", "fp16")))
    assert rates == {chosen_rate([run for run in section.pretraining_sweep if run.recipe == recipe])}


def test_the_suite_main_has_no_run_left_to_train():
    specs, _ = Plan({"suite": "main"}).left_to_do()
    assert sorted(spec.name for spec in specs.values()) == []


def test_every_published_run_can_be_reproduced_from_its_settings(evidence):
    runs = [*evidence.main.measured.records, *evidence.finetuning.measured.records, *evidence.drift, *evidence.scaling]
    assert all(RunSpec.recorded(run, run.key).config.updates == run.budget for run in runs)


def test_every_paper_update_fits_a_card_of_80_gb(evidence):
    sizes = [each.peak_memory_gb for memory in evidence.main.measured.memories for each in memory.footprints]
    assert len(sizes) == 56 and max(sizes) < 80  # six cells of nine recipes, and Voicebox's two in bf16-true


def test_two_checkpoints_are_nan_in_fp16_and_none_is_in_bf16(evidence):
    def failing(precision):
        return {name for name, each in evidence.atlas.items() if "NaN" in each.wer_text(Arm(precision))}

    assert (failing("fp16"), failing("bf16")) == ({"wav2vec2-base-960h", "parakeet-ctc-0.6b"}, set())


def test_a_key_bias_drifts_further_in_half_precision_than_one_that_learns(evidence):
    usual = [run for run in evidence.drift if run.config["optimiser"]["epsilon"] == 1e-8 and run.precision != "fp32"]
    assert usual and all(run.curves["key_bias_drift"][-1] > run.curves["query_bias_drift"][-1] for run in usual)


def test_a_key_bias_makes_the_gradient_in_bf16_less_true(evidence):
    cosines = evidence.atlas["wav2vec2-base-960h"].gradients.by_clip
    pairs = list(zip(cosines["bf16"], cosines["bf16 mended"], strict=True))
    assert len(pairs) == 8 and all(published < mended for published, mended in pairs)


@pytest.mark.parametrize("rate", [2e-5, 1e-4])
def test_bf16_weights_alone_lose_most_steps_and_score_worse_than_with_any_remedy(evidence, rate):
    plain = bf16_true_runs(evidence, "reported", rate)
    remedies = ("stochastic_rounding", "kahan", "master_weights")
    remedied = [run for remedy in remedies for run in bf16_true_runs(evidence, remedy, rate)]
    assert (len(plain), len(remedied)) == (3, 9)
    assert all(run.weight_use.unchanged_share > 0.5 and not run.nonfinite_losses for run in plain)
    assert max(wers(remedied)) < min(wers(plain))


@pytest.fixture(scope="module")
def scaling(evidence):
    return Scaling(evidence.scaling, RESULTS)


def test_the_forecast_was_fitted_on_the_fitted_runs_alone(scaling):
    assert scaling.stored["fitted_on"] == sorted(run.key for run in scaling.by_role["fitted"])
    assert scaling.stored["exponents"] == {name: list(each) for name, each in scaling.law.exponents().items()}


def test_the_law_misses_only_a_wider_run_and_the_reporters_failure(scaling):
    wider = scaling.forecasts["wider"]
    first, second = sorted(map(first_overflow, scaling.by_role["wider"]))
    assert first < wider.low <= second < wider.update
    assert scaling.inside == len(scaling.tests) - 1
    assert scaling.forecasts["the reporter's"].low > REPORTERS_FAILURE


def test_every_overflow_of_the_scaling_runs_is_in_the_attention(scaling):
    places = {run.diagnosis.module.rpartition(".")[2] for run in scaling.runs if run.precision == "fp16"}
    assert places == {"attention"}


@pytest.mark.parametrize("change", ["twice the batch", "weight decay"])
def test_a_larger_batch_and_weight_decay_hardly_delay_the_overflow(scaling, change):
    for run in scaling.by_role[change]:
        same = (run.seed, run.slope, run.config["model"])
        (twin,) = (each for each in scaling.by_role["fitted"] if (each.seed, each.slope, each.config["model"]) == same)
        assert 1 < first_overflow(run) / first_overflow(twin) < 1.11


def test_the_scaling_runs_rate_is_too_high_for_fp32_as_well(scaling):
    (run,) = scaling.by_role["in fp32"]
    assert not run.nonfinite_losses and max(run.curves["attention_score"]) > 65_504 and run.wer > 60


def test_bf16_gains_up_to_a_half_and_the_timings_noise_hides_the_cost_of_a_fix(evidence):
    speeds = evidence.main.measured.speeds
    assert len(speeds) == 9 and all(speed.is_citable(timing) for speed in speeds for timing in speed.timings)
    for speed in speeds:
        itself, fixed, *in_bf16 = (timing.ratio for timing in speed.timings)
        assert abs(itself.value - 1) < 0.2 and fixed.high > itself.low
        assert all(1 < ratio.value < 1.6 for ratio in in_bf16)
