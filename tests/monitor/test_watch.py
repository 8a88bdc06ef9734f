import math
import re
import subprocess
import sys
import warnings
from collections import namedtuple
from dataclasses import dataclass

import faults
import numpy as np
import pytest
import torch
from faults import Apply, Net, build, mean_square
from torch import nn

import nanbench

pytestmark = pytest.mark.filterwarnings("ignore:nanbench")


def step(watch, model, batch, loss_fn=mean_square, scaler=None, precision="fp16"):
    model.zero_grad()
    watch.before(batch)
    with nanbench.autocast(precision):
        loss = loss_fn(model, batch)
    (scaler.scale(loss) if scaler else loss).backward()
    return watch.after(loss)


def rarely_failing():
    """It fails only when dropout happens to zero a whole frame."""
    return Net(nn.Sequential(nn.Dropout(0.4), Apply(lambda x: x / x.abs().sum(-1, keepdim=True)), nn.BatchNorm1d(12)))


def test_replay_on_a_fresh_model_gives_the_same_failure_dropout_and_all(tmp_path, cli):
    model = rarely_failing()
    watch = nanbench.Watch(model, mean_square, folder=tmp_path)
    batch = (torch.randn(4, 12, 8),)
    number, incident = next((n, saved) for n in range(1, 500) if (saved := step(watch, model, batch)))
    assert number > 1 and incident.name == f"step{number}"

    fresh = rarely_failing().eval()
    weights = fresh.head.weight.clone()
    report = nanbench.replay(incident, fresh, mean_square)
    assert (report.phase, report.module, report.op) == ("forward", "suspect.1", "div")
    assert report.samples == [], "the mask is to blame, whichever sample meets it"
    assert cli("explain", incident).strip() == str(report)
    assert torch.equal(fresh.head.weight, weights) and not fresh.training
    saved = torch.load(incident / "step.pt", weights_only=True)
    assert saved["state"]["suspect.2.running_mean"].isfinite().all()
    assert not model.suspect[2].running_mean.isfinite().all()


def test_the_scalers_normal_skips_are_no_incident_but_reaching_its_floor_is(tmp_path):
    def run(case, updates):
        optimiser, scaler = torch.optim.SGD(case.model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 2.0**24)
        watch = nanbench.Watch(case.model, scaler=scaler, folder=tmp_path)
        for update in range(updates):
            if step(watch, case.model, case.batch, scaler=scaler):
                return update
            scaler.step(optimiser)
            scaler.update()
        assert scaler.get_scale() < 2**24
        return None

    assert run(build(faults.padding_mask), 20) is None
    assert run(build(faults.square_root_of_zero), 50) == math.ceil(math.log2(2**24 / 1e-4))


def test_incidents_are_capped_across_runs(tmp_path):
    case = build(faults.log_of_zero)
    for _ in range(2):
        watch = nanbench.Watch(case.model, folder=tmp_path, max_incidents=2)
        for _ in range(4):
            step(watch, case.model, case.batch)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step1", "step2"]


def test_stop_raises_after_saving(tmp_path, cli):
    case = build(faults.log_of_zero)
    with pytest.raises(FloatingPointError, match="reached the loss"):
        step(nanbench.Watch(case.model, folder=tmp_path, stop=True), case.model, case.batch)
    assert "nanbench.replay(" in cli("explain", tmp_path / "step1")
    assert "the first cause is in" in cli("explain", tmp_path)


@dataclass
class Custom:
    inner: tuple
    lengths: np.ndarray


def test_a_batch_of_the_users_own_classes_comes_back_usable(tmp_path):
    case = build(faults.log_of_zero)
    batch = Custom(namedtuple("Inner", "x ids")(case.batch[0], list("abcd")), np.arange(4))

    def loss_fn(model, batch):
        return model(batch.inner.x).sum() * int(batch.lengths.sum())

    incident = step(nanbench.Watch(case.model, folder=tmp_path), case.model, batch, loss_fn)
    assert nanbench.replay(incident, case.model, loss_fn).op == "log"
    with pytest.raises(ValueError, match="of another model"):
        nanbench.replay(incident, nn.Linear(1, 1), loss_fn)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_an_incident_with_pickled_code_is_refused_unrun(tmp_path):
    case = build(faults.log_of_zero)
    incident = step(nanbench.Watch(case.model, folder=tmp_path), case.model, case.batch)
    torch.save({"batch": Trap(tmp_path / "ran")}, incident / "step.pt")
    with pytest.raises(ValueError, match="damaged"):
        nanbench.replay(incident, case.model, mean_square)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("growth", "warns"), [(1.1, True), (1.0, False)])
def test_growing_scores_are_announced_before_they_overflow(tmp_path, growth, warns):
    case = build(faults.padding_mask)
    watch = nanbench.Watch(case.model, folder=tmp_path, sample_every=2)
    warned = failed = None
    for update in range(1, 80):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if step(watch, case.model, case.batch):
                failed = update
                break
        if caught and not warned:
            warned, text = update, str(caught[0].message)
        case.model.suspect.query.weight.data *= growth
    assert (warned is not None, failed is not None) == (warns, warns)
    assert 0 <= watch.headroom["head"].underflow <= 1
    if warns:
        assert "bmm in suspect" in text and warned < failed - 10
        assert abs(warned + int(re.search(r"about\s+(\d+)\s+updates", text)[1]) - failed) <= 3


def test_headroom_is_the_bits_between_the_largest_product_and_the_limit():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Apply(lambda x: x * x), Apply(lambda x: x.exp().log() ** 4))
    nn.init.constant_(model[0].weight, -2)
    room = nanbench.headroom(model, lambda model, x: model(x).sum() * 1e-20, torch.tensor([[4.0]]))
    assert room.modules["0"].bits == pytest.approx(math.log2(65504 / 8))
    assert room.bits == room.modules["1"].bits == pytest.approx(math.log2(65504 / 64))
    assert "2" not in room.modules, "autocast keeps exp and pow in fp32"
    assert not room.safe and room.modules["0"].underflow == 1 and "Nearly all gradients underflow" in str(room)
    assert "Safe in fp16" in str(nanbench.headroom(model, lambda model, x: model(x).sum(), torch.tensor([[1.0]])))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_headroom_leaves_out_what_the_model_keeps_in_fp32(device):
    def power(x):
        with torch.autocast(device, enabled=False):
            return (x.float() * 1e4 @ x.float().mT * 1e4 @ x.float()).abs().log()

    assert nanbench.headroom(Net(Apply(power)), mean_square, (torch.randn(4, 12, 8),)).safe


@pytest.mark.parametrize("make", [*faults.HEALTHY, faults.score_overflow, faults.activation_growth])
def test_headroom_in_fp32_foretells_what_fp16_does(make):
    case = build(make)
    assert nanbench.headroom(case.model, case.loss_fn, case.batch).safe == (case.module is None)


RANK = """
import datetime, sys, torch, nanbench
rank, stop = int(sys.argv[1]), sys.argv[2] == "True"
torch.distributed.init_process_group("gloo", "file://" + sys.argv[3], datetime.timedelta(seconds=60), 2, rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
loss_fn = lambda model, batch: model(batch).sum()
scaler = torch.amp.GradScaler("cpu")
watch = nanbench.Watch(model, loss_fn, precision="fp32", scaler=scaler, stop=stop)
try:
    for step in range(1, 5):
        batch = torch.full((2, 2), torch.nan if (rank, step) == (1, 2) else 1.0)
        model.zero_grad()
        watch.before(batch)
        loss = loss_fn(model, batch)
        scaler.scale(loss).backward()
        watch.after(loss)
except FloatingPointError:
    pass
print(step)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "last_step"), [(False, "4"), (True, "2")])
def test_one_ranks_failure_hangs_no_other(tmp_path, monkeypatch, stop, last_step):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    commands = [[sys.executable, "-c", RANK, str(rank), str(stop), tmp_path / "meeting"] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [rank.communicate(timeout=120)[0].strip() for rank in ranks] == [last_step] * 2
    (incident,) = (tmp_path / "incidents").iterdir()
    assert incident.name == "rank1-step2"
    assert nanbench.replay(incident, nn.Linear(2, 2), lambda model, batch: model(batch).sum()).phase == "input"


def test_a_singular_gradient_is_told_from_a_normal_skip_which_is_never_run_again(tmp_path):
    case, calls = build(faults.square_root_of_zero), []
    case.model.register_forward_pre_hook(lambda *_: calls.append(None))
    ordinary, scaler = (torch.randn(4, 12, 8),), torch.amp.GradScaler("cpu", 2.0**30)
    optimizer = torch.optim.SGD(case.model.parameters(), 0)
    watch = nanbench.Watch(case.model, mean_square, scaler=scaler, folder=tmp_path)
    for _ in range(24):
        assert step(watch, case.model, ordinary, scaler=scaler) is None
        scaler.step(optimizer)
        scaler.update()
    assert len(calls) == 24 and 2**6 < scaler.get_scale() < 2**24
    scaler.update(64.0)
    incident = step(watch, case.model, case.batch, scaler=scaler)
    assert incident.stat().st_mode & 0o777 == 0o700 and nanbench.replay(incident, case.model, mean_square).op == "sqrt"


def test_a_micro_batch_that_is_summed_onto_a_failure_takes_no_slot(tmp_path):
    case = build(faults.square_root_of_zero)
    watch = nanbench.Watch(case.model, mean_square, folder=tmp_path)
    for batch in ((torch.randn(4, 12, 8),), case.batch, (torch.randn(4, 12, 8),)):
        watch.before(batch)
        with nanbench.autocast("fp16"):
            (loss := mean_square(case.model, batch)).backward()
        watch.after(loss)
    assert [path.name for path in tmp_path.iterdir()] == ["step2"]


def test_a_step_is_run_again_in_the_arithmetic_that_it_had_and_is_never_called_healthy(tmp_path):
    model, batch = Net(Apply(lambda x: (x.abs() + 12).exp().log())), (torch.randn(4, 12, 8),)
    watch = nanbench.Watch(model, mean_square, folder=tmp_path)
    watch.before(batch)
    with torch.autocast("cpu", torch.float16):  # which leaves exp in half, as CUDA's does not
        loss = mean_square(model, batch)
    report = nanbench.replay(incident := watch.after(loss), model, mean_square)
    assert (report.op, report.fails_in_fp32) == ("exp", False) and nanbench.diagnose(model, mean_square, batch).ok
    other = nanbench.replay(incident, model, lambda model, batch: model.embed(batch[0]).float().mean())
    assert not other.ok and "did not repeat" in str(other)


def test_diagnose_traces_an_exception_to_its_birth_and_raises_any_other():
    model, batch = (  # torch.compile turns the default check off for the whole process
        Net(Apply(lambda x: torch.distributions.Normal(x.float().log(), 1, validate_args=True).rsample())),
        (torch.randn(4, 12, 8),),
    )
    report = nanbench.diagnose(model, mean_square, batch)
    assert (report.spoilt, report.op, report.fails_in_fp32) == ("exception", "log", True)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nanbench.diagnose(Net(Apply(lambda x: x.log()[0] @ x[0])), mean_square, batch)


def test_a_model_whose_gradients_vanish_or_whose_scale_would_sink_is_not_safe_or_healthy():
    model, batch = Net(nn.Identity()), (torch.randn(4, 12, 8),)
    report = nanbench.diagnose(model, lambda model, batch: mean_square(model, batch) * 1e-7, batch)
    assert (report.spoilt, report.remedies[0]) == ("stall", "raise the loss scale to 65536")

    def hidden_overflow(x):
        with torch.autocast("cpu", enabled=False):
            return torch.where((grown := (20 * x).exp()).isinf(), x, grown.log1p())

    assert not nanbench.headroom(Net(Apply(hidden_overflow)), mean_square, batch).safe
