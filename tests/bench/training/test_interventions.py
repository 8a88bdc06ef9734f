"""The remedies that act on the growth of attention scores, each against arithmetic by hand."""

import copy

import pytest
import torch
from small_runs import FROM_SCRATCH, batch_of, model_of, trainer_of
from torch import nn

from nanbench.bench.config.layers import Arithmetic
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.attention import Attention
from nanbench.bench.models.building import place_model
from nanbench.bench.models.positions import RelativePositions
from nanbench.bench.models.system import Loss, Step, System
from nanbench.bench.training.update import Updater
from nanbench.errors import InputError

CPU, STEP = torch.device("cpu"), Step(False, 0.9)


class Attends(System):
    """Its first head's scores are large, and its second's small."""

    def __init__(self, **arithmetic):
        super().__init__(None, None)
        self.attention = Attention(8, 2, Arithmetic(**arithmetic), RelativePositions(8, 2, query_biases=True))
        with torch.no_grad():
            self.attention.positions.biases.normal_()
            for layer in (self.attention.query, self.attention.key):
                layer.weight[:4] *= 20

    def losses(self, batch, step):
        yield Loss(0 * self.attention(batch["x"].to(self.dtype)).sum(), 2)

    def logits(self, x):
        seen = []
        with self.attention.logits.register_forward_hook(lambda *call: seen.append(call[-1])):
            self.attention(x.to(self.dtype))
        return seen[0].float() * self.attention.logit_unit


def updater_of(model, precision="fp32", **settings):
    plain = {"optimiser.weight_decay": 0, "half": "whole-model", "scaler.initial": 1}
    spec = RunSpec.of("avec_ao", precision=precision, overrides=plain | settings)
    return Updater(spec, place_model(spec, model, CPU), CPU)


@pytest.mark.parametrize(("precision", "scale"), [("fp32", "last"), ("fp32", "wavlm"), ("fp16", "first")])
def test_the_logit_clip_brings_a_head_down_to_the_limit_and_leaves_the_others(precision, scale):
    model, x = Attends(scale=scale), torch.randn(2, 6, 8)
    updater = updater_of(model, precision, logit_clip=10)
    before = model.eval().logits(x).abs().amax((0, 2, 3))
    updater.update([{"x": x}], STEP, 1e-12, 0)  # in evaluation nothing is noted
    assert model.logits(x).abs().amax((0, 2, 3)).tolist() == before.tolist()
    model.train()
    updater.update([{"x": x}], STEP, 1e-12, 0)
    assert before[0] > 100 and before[1] < 10
    assert model.logits(x).abs().amax((0, 2, 3)).tolist() == pytest.approx([10, before[1].item()], rel=3e-3)
    for own, master in zip(model.parameters(), updater.master.weights, strict=True):
        assert torch.equal(own, master.to(own.dtype))


def test_the_score_penalty_is_the_excess_over_25_for_each_utterance():
    model, x = Attends(), torch.randn(2, 6, 8)
    excess = sum(max(0, abs(value) - 25) for value in model.logits(x).flatten().tolist())
    result = updater_of(model, score_penalty=0.01).update([{"x": x}], STEP, 1e-12, 0)
    assert result.loss == pytest.approx(0.01 * excess / 2, rel=1e-5) and result.gradient_norm > 0


def test_independent_decay_ignores_the_rate_and_a_skipped_update():
    model, x = Attends(), torch.randn(2, 6, 8)
    before, updater = copy.deepcopy(model.state_dict()), updater_of(model, independent_decay=0.25)
    for rate, factor in ((1e-12, 1), (1.0, 1), (1.0, torch.nan)):
        updater.update([{"x": x * factor}], STEP, rate, 0)
    torch.testing.assert_close(model.state_dict(), {name: value * 0.75**2 for name, value in before.items()})


def test_the_soft_cap_is_fifty_times_the_tanh_of_a_fiftieth():
    model, x = Attends(soft_cap=50), torch.randn(2, 6, 8)
    attention = model.attention
    weights = (50 * torch.tanh(model.logits(x) / 50)).softmax(-1)
    mixed = torch.einsum("bhqk,bkhd->bqhd", weights, attention.value(x).view(2, 6, 2, 4))
    torch.testing.assert_close(attention(x), attention.output(mixed.flatten(2)))


@pytest.mark.parametrize("setting", ["logit_clip", "score_penalty"])
def test_a_remedy_that_cannot_see_the_scores_is_refused(setting):
    with pytest.raises(InputError, match=setting):
        updater_of(Attends(fused=True), **{setting: 1})


@pytest.mark.parametrize("wide", [False, True])
def test_a_variance_past_fp16s_limit_fits_only_a_batch_norm_in_fp32(wide):
    spec = RunSpec.of("w2v2_conformer", precision="fp16", overrides={"fp32_batch_norm": wide})
    norm = place_model(spec, nn.Sequential(nn.BatchNorm1d(1, momentum=1)), CPU)[0]
    assert norm(torch.tensor([[-1000.0], [1000.0]]).half()).dtype == torch.float16
    assert norm.running_var.item() == (2e6 if wide else torch.inf)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_mirgans_accumulation_takes_the_steps_that_it_would_with_every_graph_kept(small_corpus, precision):
    states = []
    for keeps_graphs in (False, True):
        trainer = trainer_of(small_corpus, "mirgan", precision=precision)
        if keeps_graphs:
            trainer.model._without_graph = trainer.model.forward
        assert trainer.updater.update([batch_of(8000), batch_of(6000, 4000)], STEP, 1e-3, 0).applied
        states.append(trainer.model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", FROM_SCRATCH)
def test_cells_that_are_run_once_are_the_same_computation(recipe):
    """Every pair that the main experiment merges, bit for bit through two updates."""
    for precision in ("fp32", "bf16", "fp16"):
        spec = RunSpec.of(recipe, "reported", precision, "main", overrides={"scaler.initial": 1})
        states = []
        for variant in ["reported", *spec.stands_for] if spec.stands_for else []:
            twin = RunSpec.of(recipe, variant, precision, "main", overrides=spec.overrides)
            model = place_model(twin, model_of(recipe, variant, "main"), CPU).train()
            updater = Updater(twin, model, CPU)
            assert all(updater.update([batch_of(8100, 5000)], STEP, 1e-2, seed).applied for seed in range(2))
            states.append(model.state_dict())
        torch.testing.assert_close(states[:1], states[1:], rtol=0, atol=0)


def test_which_fixes_change_nothing():
    merged = {
        (recipe, precision)
        for recipe in FROM_SCRATCH
        for precision in ("fp32", "bf16", "fp16")
        if RunSpec.of(recipe, "reported", precision, "main").stands_for == ["fixed"]
    }
    in_fp32 = {(recipe, "fp32") for recipe in ("avec_ao", "avec_av", "avec_vo", "espnet_conformer", "w2v2_conformer")}
    assert merged == in_fp32 | {("espnet_conformer", "bf16"), ("espnet_conformer", "fp16")}
