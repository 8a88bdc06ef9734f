"""Each reported failure arises from ordinary tensors, its fix holds, and the diagnosis names it."""

import pytest
import torch
from small_runs import FROM_SCRATCH, batch_of, model_of, summed_loss

import nanbench
from nanbench.bench.config.layers import (
    AdversarySettings,
    Arithmetic,
)
from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.config.schema import Decoding
from nanbench.bench.models.adversary import Discriminator
from nanbench.bench.models.attention import Attention
from nanbench.bench.models.system import Step, Task

FRAMES_149, FRAMES_150 = 47648, 47680


def is_finite(model, batch, precision):
    with nanbench.autocast(precision):
        loss = summed_loss(model, batch)
    return bool(loss.isfinite()) and all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize(
    ("recipe", "variant", "precision", "samples", "finite"),
    [
        ("avec_ao", "reported", "fp16", FRAMES_149, False),
        ("avec_av", "reported", "fp16", FRAMES_149, False),
        ("avec_ao", "adamw", "fp16", FRAMES_149, False),
        ("avec_ao", "reported", "fp16", FRAMES_150, True),
        ("avec_ao", "reported", "bf16", FRAMES_149, True),
        ("avec_vo", "reported", "fp16", FRAMES_149, True),
        *(
            ("avec_ao", fix, "fp16", FRAMES_149, True)
            for fix in ("fixed", "fp32_scores", "finite_fill", "keys_only", "no_patches")
        ),
    ],
)
def test_avec_is_nan_only_in_fp16_when_the_last_patch_is_short(recipe, variant, precision, samples, finite):
    assert is_finite(model_of(recipe, variant), batch_of(samples), precision) == finite


@pytest.mark.parametrize(
    ("arithmetic", "limit"),
    [
        (Arithmetic(scale="last"), 65504 / 8),
        (Arithmetic(scale="last", fp32_from="softmax"), 65504 / 8),
        (Arithmetic(scale="first", fp32_from="softmax"), 65504),
        (Arithmetic(scale="wavlm"), 65504 * 32),
        (Arithmetic(fp32_from="products"), None),
        (Arithmetic(fused=True), None),
    ],
)
def test_each_way_of_scoring_overflows_at_its_own_logit(arithmetic, limit):
    attention = Attention(64, 1, arithmetic, bias=False).half()
    for projection in (attention.query, attention.key):
        torch.nn.init.eye_(projection.weight)

    def holds(logit):
        return bool(attention(torch.full((1, 3, 64), (logit / 8) ** 0.5).half()).isfinite().all())

    assert holds(0.98 * limit) and not holds(1.02 * limit) if limit else holds(1e8)


@pytest.mark.parametrize(("dtype", "logit"), [(torch.bfloat16, 7), (torch.float16, 9), (torch.float32, 17)])
@pytest.mark.parametrize(("settings", "cured"), [({}, False), ({"loss_from": "logits"}, True), ({"clamp": 1e-7}, None)])
def test_a_saturated_sigmoid_leaves_the_loss_finite_and_the_gradient_nan(dtype, logit, settings, cured):
    discriminator = Discriminator(1, AdversarySettings(**settings))
    discriminator.layers = torch.nn.Identity()
    logits = torch.tensor([0.5, logit], dtype=dtype, requires_grad=True)
    loss = discriminator(logits, as_sound=True, as_video=True)
    loss.backward()
    assert loss.isfinite()
    if cured is None:  # in half precision 1 - 1e-7 is 1, so the frame is still dropped
        assert (loss > logit) == (dtype == torch.float32)
    else:
        assert logits.grad.isfinite().all() == cured


def grown(recipe, variant, factors):
    """Weights of the size that long training can reach, which a test has no time to train to."""
    model = model_of(recipe, variant)
    for name, factor in factors.items():
        model.get_parameter(name).data *= factor
    return model


def scores_of(attention, factor):
    return {f"{attention}.{name}.weight": factor for name in ("query", "key")}


GEGLU = "transformer.layers.1"
FAILURES = [
    ("avec_ao", "fixed", {}, "fp16", "forward", "streams.sound.1.blocks.0.attention.attention"),
    ("avec_av", "fixed", {}, "fp16", "forward", "streams.sound.1.blocks.0.attention.attention"),
    ("w2v2_conformer", "fixed", scores_of("blocks.1.attention", 150), "fp16", "forward", "blocks.1.attention"),
    (
        "speech2c",
        "fixed",
        scores_of("encoder.layers.2.attention", 400),
        "fp16",
        "forward",
        "encoder.layers.2.attention",
    ),
    ("voicebox", "fp32_branches", {f"{GEGLU}.expand.weight": 200}, "fp16", "forward", GEGLU),
    ("mirgan", "fixed", {"discriminator.layers.2.weight": -60}, "bf16", "backward", "discriminator"),
]


@pytest.mark.parametrize(("recipe", "fix", "factors", "precision", "phase", "module"), FAILURES)
@pytest.mark.slow
def test_each_recipes_failure_is_diagnosed_and_its_fix_holds(recipe, fix, factors, precision, phase, module):
    def diagnose(variant):
        model, whole = grown(recipe, variant, factors), find_recipe(recipe)[1].settings["half"] == "whole-model"
        model.to(getattr(torch, {"fp16": "half", "bf16": "bfloat16"}[precision]) if whole else torch.float32)
        return nanbench.diagnose(
            model, lambda model, batch: summed_loss(model, batch, True), batch_of(8000, 8000), precision
        )

    report = diagnose("reported")
    assert (report.phase, report.module, report.fails_in_fp32) == (phase, module, False)
    assert diagnose(fix).ok


@pytest.mark.parametrize("recipe", ["speech2c", "w2v2_conformer"])
def test_the_deliberate_infinity_in_the_logits_is_no_fault(recipe):
    assert nanbench.diagnose(
        model_of(recipe).half(), lambda model, batch: summed_loss(model, batch, True), batch_of(16000)
    ).ok


KEEPING_THE_FUNCTION = [
    (recipe, name)
    for recipe in FROM_SCRATCH
    for name, variant in find_recipe(recipe)[1].variants.items()
    if variant.changes == "nothing" and variant.set
]


@pytest.mark.parametrize(("recipe", "variant"), KEEPING_THE_FUNCTION)
def test_a_variant_that_changes_nothing_equals_reported_in_fp64(recipe, variant):
    batch = batch_of(8000, 6500)
    for pretraining in {False, "pretraining" in find_recipe(recipe)[1].settings}:
        results = []
        for name in ("reported", variant):
            model = model_of(recipe, name).double()
            loss = summed_loss(model, batch, pretraining)
            loss.backward()
            results.append(
                (loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None})
            )
        for name, gradient in results[0][1].items():  # a weight that the variant drops must have had no gradient
            results[1][1].setdefault(name, torch.zeros_like(gradient))
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)


def test_the_finite_fill_has_reporteds_forward_pass_in_fp32():
    losses = [
        summed_loss(model_of("avec_ao", variant), batch_of(FRAMES_149)) for variant in ("reported", "finite_fill")
    ]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(("variant", "second_phase_trains_it"), [("reported", True), ("frozen_discriminator", False)])
def test_mirgans_first_phase_reaches_only_the_discriminator(variant, second_phase_trains_it):
    model, reached = model_of("mirgan", variant), []
    for loss in model.losses(batch_of(8000, 8000), Step(False, 0)):
        model.zero_grad()
        loss.total.backward()
        reached.append({name.split(".")[0] for name, weight in model.named_parameters() if weight.grad is not None})
    assert reached[0] == {"discriminator"}
    assert {"lips", "generator", "decoder"} <= reached[1] and ("discriminator" in reached[1]) == second_phase_trains_it


def test_voicebox_samples_cannot_copy_the_true_speech():
    model = model_of("voicebox", task=Task(29, 100, model_of("avec_ao").eval())).eval()
    batch, samples = batch_of(8000), []
    for sound in (batch["sound"], torch.rand_like(batch["sound"])):
        torch.manual_seed(0)
        with torch.no_grad():
            samples += model.transcribe(batch | {"sound": sound}, Decoding(ode_steps=1))["samples"].sounds
    assert torch.equal(*samples) and samples[0].shape == (8000,) and samples[0].any()
