import copy

import pytest
import torch
from small_runs import FROM_SCRATCH, small_checkpoint, trainer_of
from torch import nn

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.building import place_model
from nanbench.bench.models.system import Loss, Step, System
from nanbench.bench.training.update import Updater
from nanbench.bench.training.weight_use import WeightCensus

CPU = torch.device("cpu")
ROUNDINGS = ("nearest", "stochastic", "kahan", "master")


class Slope(System):
    """Every weight starts at 1, and has the batch as its gradient."""

    def __init__(self):
        super().__init__(None, None)
        self.weight = nn.Parameter(torch.ones(4096))

    def losses(self, batch, step):
        yield Loss((self.weight * batch["x"]).float().sum())


def updater_of(model, **overrides):
    spec = RunSpec.of("avec_ao", precision="bf16-true", overrides={"optimiser.weight_decay": 0} | overrides)
    return Updater(spec, place_model(spec, model, CPU), CPU)


def test_its_updates_are_those_of_a_plain_bf16_loop_to_the_bit():
    settings = {"kind": "adamw", "clip": None, "weight_decay": 0.1, "epsilon": 1e-8, "betas": [0.9, 0.98]}
    updater = updater_of(Slope(), optimiser=settings)
    plain = copy.deepcopy(updater.model)
    optimiser = torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.98), 1e-8, 0.1, fused=True)
    for _ in range(5):
        batch = {"x": torch.randn(4096).bfloat16()}
        updater.update([batch], Step(False, 0), 0.01, 0)
        optimiser.zero_grad()
        next(plain.losses(batch, None)).total.backward()
        optimiser.step()
    assert plain.weight.dtype == torch.bfloat16 and (plain.weight != 1).any()
    torch.testing.assert_close(updater.model.weight, plain.weight, rtol=0, atol=0)
    torch.testing.assert_close(
        updater.optimiser.state[updater.model.weight], optimiser.state[plain.weight], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("rounding", "moved", "unchanged", "bytes_each"),
    [("nearest", 0, 1, 8), ("stochastic", 0.04, 0, 8), ("kahan", 0.04, 0, 10), ("master", 0.04, 0, 20)],
)
def test_small_steps_are_lost_unless_a_remedy_keeps_them(rounding, moved, unchanged, bytes_each):
    """Below 1, bf16's numbers are 0.0039 apart. Adam's step under a constant gradient is the rate."""
    updater = updater_of(Slope(), rounding=rounding)
    census = WeightCensus(updater)
    for _ in range(40):
        updater.update([{"x": torch.ones(4096).bfloat16()}], Step(False, 0), 0.001, 0)
    assert 1 - updater.model.weight.float().mean().item() == pytest.approx(moved, abs=0.003)
    use = census.take()
    assert (use.unchanged_share, use.bytes_each) == (pytest.approx(unchanged, abs=0.01), bytes_each)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_gradient_that_is_not_finite_takes_no_step(rounding):
    updater = updater_of(Slope(), rounding=rounding)
    result = updater.update([{"x": torch.full((4096,), torch.inf).bfloat16()}], Step(False, 0), 0.1, 0)
    assert not result.applied and (updater.model.weight == 1).all()


@pytest.mark.parametrize(
    ("recipe", "rounding"),
    [*((recipe, "nearest") for recipe in FROM_SCRATCH), *(("mirgan", rounding) for rounding in ROUNDINGS[1:])],
)
@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(small_corpus, tmp_path, recipe, rounding):
    def trained(checkpoint, **overrides):
        trainer = trainer_of(small_corpus, recipe, "reported", "bf16-true", updates=3, rounding=rounding, **overrides)
        assert trainer.train(tmp_path / checkpoint, 0 if overrides else 1e9) is None
        return trainer

    whole = trained("whole.pt")
    trained("parts.pt", stop_at=2)
    resumed = trained("parts.pt")
    assert {weight.dtype for weight in whole.model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.history.updates == 3


@pytest.mark.slow
def test_a_published_checkpoint_is_fine_tuned_and_forked(train, tmp_path):
    folder, *_ = small_checkpoint(tmp_path / "published")
    record = train("w2v2_finetune", "--precision", "bf16-true", "--set", f"model.checkpoint={folder}")
    assert (record["precision"], record["updates"], record["weight_use"]["bytes_each"]) == ("bf16-true", 3, 8)
    fork = train("w2v2_finetune", "--from", tmp_path / "run", "--variant", "kahan", out="fork", updates=5)
    assert (fork["updates"], fork["weight_use"]["bytes_each"]) == (5, 10)


def test_a_rounding_is_no_other_computation_in_another_precision():
    def computations(precision):
        return {RunSpec.of("w2v2_conformer", variant, precision).computation for variant in ("reported", "kahan")}

    assert [len(computations(precision)) for precision in ("fp32", "bf16", "fp16", "bf16-true")] == [1, 1, 1, 2]
