import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_runs import FROM_SCRATCH, batch_of, model_of, summed_loss, trainer_of
from torch import nn

import nanbench
from nanbench.bench.config.protocol import earliest_protocol
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.data import pieces
from nanbench.bench.models.system import Loss, Step, System
from nanbench.bench.runtime import machine
from nanbench.bench.training.optimiser import ScaleOnDevice
from nanbench.bench.training.update import Updater
from nanbench.precision import emulation
from nanbench.precision.scaling import LossScaler

CPU = torch.device("cpu")


class TwoPhases(System):
    def __init__(self):
        super().__init__(None, None)
        self.first, self.second = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def losses(self, batch, step):
        yield Loss(self.first(batch["x"]).square().sum() * batch["gain"], 3)
        yield Loss(self.second(batch["x"])[0].sum())


def test_updates_are_those_of_a_plain_loop_with_torchs_clipping_and_a_bad_phase_is_skipped():
    spec = RunSpec.of(
        "avec_ao", overrides={"optimiser": {"clip": 0.5, "kind": "adamw", "weight_decay": 0.1, "epsilon": 1e-3}}
    )
    ours = TwoPhases()
    theirs, updater = copy.deepcopy(ours), Updater(spec, ours, CPU)
    optimiser = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.98), 1e-3, 0.1)
    for gain in (1, torch.inf, 1e-3, 1):
        batch = {"x": torch.randn(3, 4), "gain": torch.tensor(gain)}
        result = updater.update([batch], Step(False, 0), 0.01, 0)
        for loss in theirs.losses(batch, None):
            optimiser.zero_grad()
            (loss.total / loss.count).backward()
            if nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).isfinite():
                optimiser.step()
        assert result.applied == (gain < torch.inf) == (result.failure is None)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_update_reads_from_its_device_once(monkeypatch):
    """A meta tensor has no values, so any other read would raise. Only the fused step is left out, which it lacks."""
    meta, reads = torch.device("meta"), []
    spec = RunSpec.of("avec_ao", overrides={"optimiser.clip": 1})
    updater = Updater(spec, TwoPhases().to(meta), meta)
    monkeypatch.setattr(updater.optimiser, "step", lambda: None)
    monkeypatch.setattr(
        torch.nn.utils, "get_total_norm", lambda some, **_: torch.cat([x.flatten() for x in some]).norm()
    )
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or [1.0] * len(tensor))
    batch = {"x": torch.empty(3, 4, device=meta), "gain": 1}
    result = updater.update([batch, batch], Step(False, 0), 0.01, 0, sampled=True)
    assert len(reads) == 1 and result.peaks == {"activation": 1} and result.state_norm == 1


@given(st.lists(st.booleans(), max_size=20), st.booleans())
def test_the_scale_on_the_device_moves_as_the_hosts(outcomes, applied):
    scaler = LossScaler(64, 3, 1, applied)
    carried = ScaleOnDevice(scaler, CPU)
    for finite in outcomes:
        scaler.update(finite)
        carried.update(torch.tensor(finite))
        assert (float(carried.scale), bool(carried.at_floor)) == (scaler.scale, scaler.at_floor)


def test_workers_make_the_same_run_across_stages_and_joined_clips(small_corpus, tmp_path):
    settings = {"updates": 6, "pretraining.share": 0.3, "batches.joined": 0.5, "batches.accumulate": 2}
    trainers = [trainer_of(small_corpus, "w2v2_conformer", workers=workers, **settings) for workers in (0, 2)]
    for trainer in trainers:
        assert trainer.train(tmp_path / "checkpoint.pt", 1e9) is None
        trainer.stop_loading()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)


def test_a_run_that_moves_to_another_machine_names_both(train, monkeypatch):
    update, calls = Updater.update, iter(range(2))

    def stopped_at_the_third(*args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return update(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="stopped"):
        patch.setattr(machine, "hardware", lambda *_: "First, 1 thread")
        patch.setattr(Updater, "update", stopped_at_the_third)
        train("avec_ao", "--checkpoint-seconds", 0)
    assert train("avec_ao")["hardware"] == f"First, 1 thread then {machine.hardware(CPU)}"


@pytest.mark.parametrize("recipe", FROM_SCRATCH)
def test_the_rule_for_old_records_spares_only_systems_that_share_no_cast_weight(recipe, monkeypatch):
    casts, cached = [], emulation._cached_cast

    def spy(tensor, dtype):
        casts.extend([id(tensor)] * isinstance(tensor, nn.Parameter))
        return cached(tensor, dtype)

    monkeypatch.setattr(emulation, "_cached_cast", spy)
    config, is_shared = RunSpec.of(recipe, overrides={"half": "autocast"}).config, False
    for pretraining in {False, config.pretraining is not None}:
        casts.clear()
        with nanbench.autocast("bf16"):
            summed_loss(model := model_of(recipe), batch_of(48_000, 40_000), pretraining)
        is_shared |= len(set(casts)) < len(casts) or any(isinstance(part, nn.RNNBase) for part in model.modules())
    assert earliest_protocol("bf16", vars(config)) == 1 + is_shared
    assert earliest_protocol("fp32", vars(config)) == 1
    assert earliest_protocol("bf16", vars(config) | {"half": "whole-model"}) == 2


def test_labelling_goes_on_from_its_last_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "CLIPS_IN_A_PIECE", 2)
    kept, asked = pieces.Pieces(tmp_path, "key"), []

    def label(indices):
        asked.append(indices)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return [torch.arange(index).numpy() for index in indices]

    with pytest.raises(KeyboardInterrupt):
        kept.labels("train", 5, label)
    assert [row.tolist() for row in kept.labels("train", 5, label)] == [list(range(index)) for index in range(5)]
    assert asked == [(0, 1), (2, 3), (2, 3), (4,)]


def test_an_infinite_running_variance_ends_no_run(small_corpus, tmp_path):
    trainer = trainer_of(small_corpus, "avec_ao", "fixed", precision="fp16")
    next(buffer for name, buffer in trainer.model.named_buffers() if name.endswith("running_var")).fill_(torch.inf)
    assert trainer.train(tmp_path / "checkpoint.pt", 99) is None and trainer.history.updates == 2
