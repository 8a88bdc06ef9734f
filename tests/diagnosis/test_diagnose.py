import copy
import json
import random
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import BAD, Apply, Net, build, mean_square
from torch import nn
from torch.utils.checkpoint import checkpoint

import nanbench
from nanbench.diagnosis.headroom import Headroom
from nanbench.diagnosis.ranges import ModuleRange
from nanbench.findings.diagnosis import Diagnosis


def diagnosed(make):
    case = build(make)
    return case, nanbench.diagnose(case.model, case.loss_fn, case.batch, case.precision, loss_scale=case.loss_scale)


def line_of(report):
    file, number = report.location.rsplit(":", 1)
    return Path(file).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize("make", faults.FAULTS)
def test_each_field_fault_gets_its_phase_module_samples_and_fp32_verdict(make):
    case, report = diagnosed(make)
    assert not report.ok
    assert (report.phase, report.module, report.fails_in_fp32) == (case.phase, case.module, case.fails_in_fp32)
    assert report.samples == case.samples
    assert json.loads(report.to_json())["phase"] == case.phase
    assert report.explanation.split()[0] in str(report)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("make", faults.HEALTHY)
def test_masks_ctc_and_deliberate_infinities_raise_no_alarm(make, precision):
    case = build(make)
    assert nanbench.diagnose(case.model, case.loss_fn, case.batch, precision).ok


@pytest.mark.parametrize(
    ("make", "op", "source", "says"),
    [
        (faults.square_root_of_zero, "sqrt", ".sqrt()", "derivative of sqrt"),
        (faults.saturated_sigmoid, "log", ".sigmoid()).log()", "div(0, 0) = NaN"),
        (faults.log_of_zero, "log", ".log()", "log(0) = -inf"),
        (faults.score_overflow, "bmm", "query @ query.mT", "past fp16's limit of 65,504"),
        (faults.fully_masked_row, "softmax", ".softmax(-1)", "every score is -inf"),
        (faults.large_mask_constant, "add_", "scores.add_", "reaches -1e+09"),
        (faults.infeasible_ctc, "ctc_loss", "F.ctc_loss", "no alignment fits"),
    ],
)
def test_the_report_names_the_operation_its_forward_line_and_the_arithmetic(make, op, source, says):
    _, report = diagnosed(make)
    assert report.op == op
    assert source in line_of(report)
    assert says in report.explanation


@pytest.mark.parametrize(
    ("make", "remedies"),
    [
        (faults.score_overflow, ["run suspect in fp32", "use fp32 throughout", "use bf16"]),
        (faults.silent_audio, [f"leave out sample {BAD}"]),
        (faults.poisoned_statistics, ["restore the non-finite weights and buffers"]),
        (faults.saturated_sigmoid, ["run criterion in fp32", "use fp32 throughout"]),
        (faults.fault_after_a_harmless_infinity, []),
    ],
)
def test_only_remedies_that_work_are_listed_smallest_first(make, remedies):
    _, report = diagnosed(make)
    assert report.remedies == remedies
    assert ("must change" in str(report)) == (not remedies)


def test_the_offered_loss_scale_is_the_highest_that_holds():
    case, report = diagnosed(faults.loss_scale_too_high)
    scale = float(next(remedy for remedy in report.remedies if "scale" in remedy).split()[-1])
    for factor, holds in ((1, True), (2, False)):
        case.model.zero_grad()
        with nanbench.autocast("fp16"):
            loss = case.loss_fn(case.model, case.batch)
        (loss * scale * factor).backward()
        assert all(weight.grad.isfinite().all() for weight in case.model.parameters()) == holds


@pytest.mark.parametrize(
    ("function", "phase", "op"),
    [
        (lambda x: (x.float() * 200).exp(), "forward", "exp"),
        (lambda x: (x * 3).acos(), "forward", "acos"),
        (lambda x: (x * 9).tanh().acos(), "backward", "acos"),
        (lambda x: x.float() ** 0.5, "forward", "pow"),
        (lambda x: x + x[x > 99].mean(), "forward", "mean"),
        (lambda x: torch.where(x > 0, x.float().sqrt(), 0), "forward", "sqrt"),
        (lambda x: x + (1 - (x > 0).float()) * -torch.inf, "forward", "mul"),
        (lambda x: torch.fft.fft(x.float() * 1e38).real, "forward", None),
        (lambda x: (x * 1e-6) / (x * 1e-6).mul(1e-3), "forward", "div"),
    ],
)
def test_kinds_on_no_list_are_found_from_their_arithmetic(function, phase, op):
    report = nanbench.diagnose(Net(Apply(function)), mean_square, (torch.randn(4, 12, 8) * 2,))
    assert report.phase == phase
    assert report.ok or (report.module == "suspect" and op in (report.op, None))


def test_an_overflow_is_blamed_though_an_earlier_harmless_overflow_shares_its_tensor():
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = Apply(lambda x: (torch.ones(12, 12).triu(1) * -1e9).half())
            self.product = Apply(lambda x, mask: torch.baddbmm(mask, x * 300, x.mT * 300))

        def forward(self, x):
            return self.product(x, self.mask(x)).softmax(-1) @ x

    assert nanbench.diagnose(Net(Scores()), mean_square, (torch.randn(4, 12, 8),)).module == "suspect.product"


def test_nan_in_padding_that_is_masked_away_is_not_blamed():
    x = torch.randn(4, 12, 8)
    x[0, 10:], x[BAD] = torch.nan, 0
    model = Net(Apply(lambda x: x.masked_fill(x.isnan(), 1).abs().log()), first=True)
    report = nanbench.diagnose(model, mean_square, (x,))
    assert (report.phase, report.op, report.samples) == ("forward", "log", [BAD])


def test_minus_infinity_in_stored_features_is_an_input_fault_but_in_a_mask_buffer_is_none():
    x = torch.randn(4, 12, 8)
    model = Net(Apply(lambda x: (x @ x.mT + model.causal).softmax(-1) @ x))
    model.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(12))
    assert nanbench.diagnose(model, mean_square, (x,)).ok
    x[1, 3, 2] = x[3, 0, 0] = -torch.inf
    report = nanbench.diagnose(model, mean_square, (x,))
    assert (report.phase, report.samples) == ("input", [1, 3])


def test_a_nan_weight_is_a_state_fault_of_its_module():
    model = Net(nn.Identity())
    model.head.weight.data[0, 0] = torch.nan
    report = nanbench.diagnose(model, mean_square, (torch.randn(4, 12, 8),))
    assert (report.phase, report.module, report.fails_in_fp32) == ("state", "head", True)


def test_statistics_that_overflow_under_a_finite_loss_are_found():
    model = Net(nn.Sequential(Apply(lambda x: x * 3000), nn.BatchNorm1d(12))).half()
    report = nanbench.diagnose(model, mean_square, (torch.randn(4, 12, 8).half(),))
    assert (report.spoilt, report.module, report.fails_in_fp32) == ("buffers", "suspect.1", False)
    assert report.remedies[0] == "run suspect.1 in fp32"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [faults.square_root_of_zero, faults.score_overflow])
def test_activation_checkpointing_does_not_move_the_blame(make, reentrant):
    case = build(make)

    def loss_fn(model, batch):
        x = checkpoint(model.suspect, model.embed(batch[0]), *batch[1:], use_reentrant=reentrant)
        return model.head(model.norm(x)).float().square().mean()

    report = nanbench.diagnose(case.model, loss_fn, case.batch)
    assert (report.phase, report.module, report.fails_in_fp32) == (case.phase, "suspect", case.fails_in_fp32)


def test_a_custom_functions_backward_pass_is_traced_to_its_module():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(root := x.abs().sqrt())
            return root

        @staticmethod
        def backward(context, gradient):
            return gradient / context.saved_tensors[0]

    report = nanbench.diagnose(Net(Apply(Root.apply)), mean_square, build(faults.silent_audio).batch)
    assert (report.phase, report.module) == ("backward", "suspect")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    names: list


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: {"a": {"x": x}, "ids": list("abcd"), "rate": 16000}, lambda batch: batch["a"]["x"]),
        (lambda x: namedtuple("Batch", "x")(x), lambda batch: batch.x),
        (lambda x: Frozen(x, list("abcd")), lambda batch: batch.x),
    ],
)
def test_samples_are_found_in_any_kind_of_batch(wrap, unwrap):
    case = build(faults.log_of_zero)
    report = nanbench.diagnose(case.model, lambda model, batch: model(unwrap(batch)).sum(), wrap(case.batch[0]))
    assert report.samples == [BAD]


@pytest.mark.parametrize("whole_model", [False, True])
def test_model_batch_and_random_state_are_left_as_found(whole_model):
    model = Net(nn.Sequential(nn.Dropout(0.5), Apply(lambda x: x.abs().log()), nn.BatchNorm1d(12)))
    model.head.weight.grad = torch.ones(8, 8)
    x = torch.randn(4, 12, 8)
    before, x_before = copy.deepcopy(model.state_dict()), x.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()

    def loss_fn(model, batch):
        model.calls = random.random() + np.random.rand()
        return model(batch.mul_(2)).sum()

    assert not nanbench.diagnose(model, loss_fn, x, whole_model=whole_model).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(x, x_before) and torch.equal(model.head.weight.grad, torch.ones(8, 8))
    assert model.embed.weight.grad is None and not hasattr(model, "calls")
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]
    assert not any(module._forward_hooks or "forward" in vars(module) for module in model.modules())


def test_a_weight_outside_the_model_keeps_its_gradient():
    temperature = nn.Parameter(torch.ones(()))
    assert nanbench.diagnose(nn.Linear(2, 2), lambda model, x: model(x).sum() * temperature, torch.ones(2, 2)).ok
    assert temperature.grad is None


def test_wrong_arguments_are_refused_in_words():
    model, x = nn.Linear(2, 2), torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"one element, not a tensor of shape \(2, 2\)"):
        nanbench.diagnose(model, lambda model, x: model(x), x)
    with pytest.raises(ValueError, match='Did you mean "fp16"'):
        nanbench.diagnose(model, lambda model, x: F.mse_loss(model(x), x), x, "FP_16")


@pytest.mark.parametrize(
    ("phase", "op", "module", "where"),
    [
        ("forward", "to", "", "a cast in the model's top level or the loss function"),
        ("forward", "mul", "1", "mul in module 1"),
        ("backward", "log", "layers.1", "log in layers.1"),
        ("forward", "log", None, "log"),
    ],
)
def test_the_place_of_birth_is_printed_in_words(phase, op, module, where):
    assert f"  where     {where}\n" in str(Diagnosis(False, "fp16", "It overflows.", phase, module, op))


def test_headroom_names_a_cast_in_words_too():
    ranges = {"scores": ModuleRange(largest=6e4, bits=0.1, op="to", underflow=None)}
    assert str(Headroom("fp16", 1, ranges)).endswith("scores: a cast")
