import copy
import inspect
from contextlib import nullcontext

import faults
import pytest
import torch
from faults import Apply, Net, build, mean_square
from torch import nn

import nanbench
from nanbench.remedies.kinds import InFp32, UsePrecision


def is_finite(model, case, region=lambda: nanbench.autocast("fp16")):
    with region():
        return bool(case.loss_fn(model, case.batch).isfinite())


def own_autocast(model, dtype=torch.float16):
    model.forward = torch.autocast("cpu", dtype)(model.forward)
    return model


def accelerated(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    accelerator.state._mixed_precision = "fp16"  # which it allows only on a GPU; the wrapping is the same
    model = accelerator.prepare(model)
    type(accelerator.state)._reset_state(True)
    return model


@pytest.mark.parametrize("prepare", [own_autocast, pytest.param(accelerated, marks=pytest.mark.libraries)])
def test_a_wrapped_model_gets_the_bare_ones_diagnosis_and_its_stored_remedy_mends_it(prepare):
    case = build(faults.score_overflow)
    bare, room = (tool(case.model, case.loss_fn, case.batch) for tool in (nanbench.diagnose, nanbench.headroom))
    model, keys = prepare(case.model), list(case.model.state_dict())
    report = nanbench.diagnose(model, case.loss_fn, case.batch)
    assert report == bare and report.fails_in_fp32 is False
    assert nanbench.headroom(model, case.loss_fn, case.batch) == room
    assert [str(cure) for cure in report.cures] == report.remedies and len(report.cures) == 3
    for cure in report.cures:
        assert not is_finite(model, case, nullcontext)
        undo = nanbench.Remedy.from_json(cure.to_json()).apply(model)
        assert is_finite(model, case, nullcontext) and list(model.state_dict()) == keys
        undo()
    assert not is_finite(model, case, nullcontext)


def test_the_printed_line_runs_as_it_stands():
    case = build(faults.score_overflow)
    names = {"nanbench": nanbench, "model": case.model}
    exec(str(nanbench.diagnose(case.model, case.loss_fn, case.batch)).splitlines()[-1].strip(), names)
    assert is_finite(case.model, case)
    names["undo"]()
    assert not is_finite(case.model, case) and "forward" not in vars(case.model.suspect)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_tried_is_that_precision_whatever_the_model_asks_for(precision):
    seen, model = [], own_autocast(nn.Sequential(nn.Linear(2, 2)), torch.bfloat16)
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    assert nanbench.diagnose(model, lambda model, x: model(x).sum(), torch.ones(2, 2), precision).ok
    assert seen == [{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]]
    assert model(torch.ones(2)).dtype == torch.bfloat16


def test_a_models_own_cast_to_half_is_not_taken_for_fp32():
    model = Net(Apply(lambda x: (x * 1e6).half().float() / 1e6))
    assert nanbench.diagnose(model, mean_square, (torch.randn(4, 12, 8),)).fails_in_fp32 is False


def test_a_half_model_keeps_its_half_weights_which_get_fp32s_gradients():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), Apply(lambda x: (x * 1e5).tanh() + x * 1e5 / 1e5)))
    exact, x = copy.deepcopy(model.half()).float(), torch.tensor([[3.0, 5.0]])
    weights = list(model.parameters())
    InFp32(("0",)).apply(model)
    assert model(x.half()).dtype == torch.float16 and list(map(id, model.parameters())) == list(map(id, weights))
    for each, given in ((model, x.half()), (exact, x)):
        each(given).sum().backward()
    torch.testing.assert_close(
        [weight.grad for weight in weights], [weight.grad.half() for weight in exact.parameters()]
    )


@pytest.mark.parametrize("remedy", [InFp32(("suspect",)), UsePrecision("bf16")])
def test_it_applies_to_a_model_that_is_compiled_and_has_run(remedy):
    torch.compiler.reset()  # torch 2.5 can crash on what other tests have compiled
    case = build(faults.score_overflow)
    model = torch.compile(own_autocast(case.model), backend="eager")
    assert not is_finite(model, case, nullcontext)
    undo = remedy.apply(model)
    assert is_finite(model, case, nullcontext)
    undo()
    assert not is_finite(model, case, nullcontext)


def test_it_applies_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    case = build(faults.score_overflow)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        model = nn.parallel.DistributedDataParallel(case.model)
        nanbench.diagnose(model, case.loss_fn, case.batch).cures[0].apply(model)
        with nanbench.autocast("fp16"):
            case.loss_fn(model, case.batch).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())
    finally:
        torch.distributed.destroy_process_group()


def test_remedies_undo_in_any_order_and_a_copy_runs_its_own_weights():
    model = nn.Sequential(nn.Linear(2, 2))
    first, second = (InFp32(("0",)).apply(model) for _ in range(2))
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[0].weight)
    assert torch.equal(twin(torch.ones(2)), twin[0].bias) and list(inspect.signature(model[0].forward).parameters) == [
        "input"
    ]
    first()
    with nanbench.autocast("fp16"):
        assert model(torch.ones(2)).dtype == torch.float32
    second()
    second()
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("in_fp32", "damaged JSON"),
        ('{"format": 2, "kind": "in_fp32"}', "newer"),
        ('{"format": 1, "kind": "in_fp23"}', 'Did you mean "in_fp32"'),
        ('{"format": 1, "kind": "in_fp32", "modules": "head"}', "takes modules"),
        ('{"format": 1, "kind": "in_fp32", "modules": ["head", "haed"]}', 'no module "haed". Did you mean "head"'),
        ('{"format": 1, "kind": "lower_loss_scale", "scale": 8}', "changes the training"),
    ],
)
def test_a_wrong_remedy_is_refused_in_words_and_changes_nothing(text, message):
    model = Net(nn.Identity())
    with pytest.raises(ValueError, match=message):
        nanbench.Remedy.from_json(text).apply(model)
    assert "forward" not in vars(model.head)
