"""What the published pages say in their own words, held to the published records."""

import pytest
from evidence import Evidence
from publish import RESULTS

from nanbench.bench.analysis.grouping import SIX_ARMS
from nanbench.bench.analysis.outcomes import Outcome, mostly, outcomes
from nanbench.bench.analysis.sweeps import hard_stress
from nanbench.bench.config.cell import Cell
from nanbench.bench.report.pretrained import Arm
from nanbench.bench.report.tables import baseline_rows
from nanbench.bench.report.words import origins


@pytest.fixture(scope="module")
def evidence():
    return Evidence.read(RESULTS)


@pytest.mark.parametrize(
    ("recipe", "workload", "places"),
    [
        ("avec_ao", "nominal", ["an in-place sum in the attention"]),
        ("mirgan", "nominal", ["the gradient of a logarithm in the discriminator"]),
        ("w2v2_conformer", "hard", ["running statistics", "the attention"]),
        ("speech2c", "hard", ["the attention"]),
        ("voicebox", "hard", ["a linear layer in a skip connection", "a linear layer in a feed-forward block"]),
    ],
)
def test_each_system_fails_where_it_is_said_to_and_trains_with_its_fix(evidence, recipe, workload, places):
    reported, fixed = (evidence.runs(recipe, workload, variant, "fp16") for variant in ("reported", "fixed"))
    assert mostly(Outcome.NAN, reported) and mostly(Outcome.TRAINED, fixed)
    assert all(place in origins(reported) for place in places)


def test_no_precision_cures_mirgan(evidence):
    assert all(mostly(Outcome.NAN, evidence.runs("mirgan", "nominal", "reported", name)) for name in ("fp32", "bf16"))


def test_mirgan_trains_in_every_run_without_our_gradient_clipping(evidence):
    runs = evidence.runs("mirgan", "nominal", "no_clip", "fp16")
    assert outcomes(runs)[Outcome.TRAINED] == len(runs) > 0


def test_three_seeds_of_voiceboxs_sweep_point_to_a_lower_rate_than_five(evidence):
    sweep = [run for run in evidence.emulated.sweep if run.recipe == "voicebox"]
    assert (hard_stress([run for run in sweep if run.seed < 103]), hard_stress(sweep)) == (4, 5.6)


@pytest.mark.parametrize(("workload", "precision"), [("nominal", "fp16"), ("hard", "bf16")])
def test_a_lower_rate_or_bf16_trains_voicebox(evidence, workload, precision):
    runs = evidence.runs("voicebox", workload, "reported", precision)
    assert outcomes(runs)[Outcome.TRAINED] == len(runs) > 0


@pytest.mark.parametrize("recipe", ["w2v2_conformer", "speech2c"])
def test_bf16_removes_every_nan_at_the_hard_rate_but_most_of_its_runs_collapse(evidence, recipe):
    runs = evidence.runs(recipe, "hard", "reported", "bf16")
    assert not outcomes(runs)[Outcome.NAN] and mostly(Outcome.COLLAPSED, runs)


@pytest.mark.parametrize(("recipe", "outcome"), [("w2v2_conformer", Outcome.TRAINED), ("speech2c", Outcome.COLLAPSED)])
def test_fp32_alone_trains_the_conformer_at_the_hard_rate_but_not_speech2c(evidence, recipe, outcome):
    assert outcomes(evidence.runs(recipe, "hard", "reported", "fp32")) == {outcome: 5}


def test_every_cell_has_three_seeds_and_five_where_a_model_from_scratch_fails(evidence):
    rows = [row for row in baseline_rows(evidence.emulated) if row.at("reported", "fp32")]
    assert len({row.workload.recipe for row in rows}) == 9
    for row in rows:
        fails = mostly(Outcome.NAN, row.at("reported", "fp16")) and row.workload.recipe != "w2v2_finetune"
        assert [len({run.seed for run in row.at(*arm)}) for arm in SIX_ARMS] == [5 if fails else 3] * 6


@pytest.mark.parametrize("recipe", ["w2v2_conformer", "speech2c", "voicebox"])
def test_each_hard_workload_is_the_one_that_its_sweep_chooses(evidence, recipe):
    sweep = [run for run in evidence.emulated.sweep if run.recipe == recipe]
    assert {run.stress for run in evidence.runs(recipe, "hard", "reported", "fp16")} == {hard_stress(sweep)}


@pytest.mark.parametrize(
    ("recipe", "variant", "outcome", "count"),
    [
        ("w2v2_conformer", "clip_asr", Outcome.NAN, 5),
        ("speech2c", "clip_asr", Outcome.NAN, 5),
        ("w2v2_conformer", "large_batch_asr", Outcome.NAN, 5),
        ("speech2c", "large_batch_asr", Outcome.NAN, 5),
        ("w2v2_conformer", "fp32_scores", Outcome.NAN, 5),
        ("speech2c", "fp32_scores", Outcome.COLLAPSED, 5),
        ("w2v2_conformer", "logit_clip", Outcome.TRAINED, 5),
        ("speech2c", "logit_clip", Outcome.COLLAPSED, 4),
        ("w2v2_conformer", "scale_first", Outcome.TRAINED, 5),
        ("speech2c", "wavlm", Outcome.COLLAPSED, 5),
        ("w2v2_conformer", "qk_norm", Outcome.TRAINED, 5),
        ("speech2c", "qk_norm", Outcome.COLLAPSED, 3),
        ("w2v2_conformer", "score_penalty", Outcome.TRAINED, 5),
        ("speech2c", "score_penalty", Outcome.COLLAPSED, 4),
        ("w2v2_conformer", "soft_cap", Outcome.TRAINED, 5),
        ("speech2c", "soft_cap", Outcome.COLLAPSED, 4),
        ("w2v2_conformer", "independent_decay", Outcome.NAN, 4),
        ("speech2c", "independent_decay", Outcome.NAN, 5),
        ("w2v2_conformer", "lower_lr_asr", Outcome.TRAINED, 5),
        ("speech2c", "lower_lr_asr", Outcome.TRAINED, 5),
    ],
)
def test_each_remedy_ends_as_the_advice_says(evidence, recipe, variant, outcome, count):
    assert outcomes(evidence.runs(recipe, "hard", variant, "fp16"))[outcome] == count


@pytest.mark.parametrize("recipe", ["w2v2_conformer", "speech2c"])
def test_scores_reach_the_limit_of_fp16_behind_a_soft_cap(evidence, recipe):
    assert max(run.peaks["attention_score"] for run in evidence.runs(recipe, "hard", "soft_cap", "fp16")) == 65504


def test_scores_in_fp32_leave_the_conformer_to_fail_in_its_batch_norm(evidence):
    assert origins(evidence.runs("w2v2_conformer", "hard", "fp32_scores", "fp16")) == "a norm's running statistics"


def test_batch_norm_in_fp32_leaves_the_conformer_to_fail_in_its_attention(evidence):
    runs = evidence.runs("w2v2_conformer", "hard", "fp32_batch_norm", "fp16")
    assert mostly(Outcome.NAN, runs) and "the attention" in origins(runs) and "norm" not in origins(runs)


def test_every_published_run_can_be_reproduced_from_its_settings(evidence):
    runs = [*evidence.main.measured.records, *evidence.finetuning.measured.records, *evidence.drift]
    assert all(Cell.recorded(run, run.key).config.updates == run.budget for run in runs)


def test_every_paper_update_fits_a_card_of_80_gb(evidence):
    sizes = [each.peak_memory_gb for memory in evidence.main.measured.memories for each in memory.footprints]
    assert len(sizes) == 54 and max(sizes) < 80


def test_two_checkpoints_are_nan_in_fp16_and_none_is_in_bf16(evidence):
    def failing(precision):
        return {name for name, each in evidence.atlas.items() if "NaN" in each.wer_text(Arm(precision))}

    assert (failing("fp16"), failing("bf16")) == ({"wav2vec2-base-960h", "parakeet-ctc-0.6b"}, set())


def test_a_key_bias_drifts_further_in_half_precision_than_one_that_learns(evidence):
    usual = [run for run in evidence.drift if run.config["optimiser"]["epsilon"] == 1e-8 and run.precision != "fp32"]
    assert usual and all(run.curves["key_bias_drift"][-1] > run.curves["query_bias_drift"][-1] for run in usual)
