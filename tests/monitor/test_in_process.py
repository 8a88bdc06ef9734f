"""`nanbench.watch`, as a notebook uses it, and its agreement with `Watch`."""

import json
import warnings

import pytest
import torch
from torch import nn

import nanbench


def train(model, optimiser, steps=6, bad=None):
    for step in range(steps):
        optimiser.zero_grad()
        (model(torch.randn(4, 4)) * (step != bad)).abs().sqrt().mean().backward()
        optimiser.step()


def test_it_sees_an_older_optimizer_and_leaves_torch_as_it_was(tmp_path):
    model = nn.Linear(4, 4)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    places = nn.Module, torch.optim.SGD, torch.optim.Optimizer, torch.amp.GradScaler
    before = [dict(vars(each)) for each in places]
    with nanbench.watch(tmp_path) as running:
        train(model, optimiser, bad=3)
    assert [dict(vars(each)) for each in places] == before and torch._C._len_torch_function_stack() == 0
    assert [(each.step, each.diagnosis.op) for each in running.findings.findings] == [(4, "sqrt")]


def test_a_second_call_ends_the_first_and_keeps_its_findings(tmp_path):
    try:
        for bad in (2, None):
            running = nanbench.watch(tmp_path)
            train(model := nn.Linear(4, 4), torch.optim.SGD(model.parameters(), 0.01), bad=bad)
    finally:
        running.end()
    counts = [
        len(json.loads((tmp_path / name / "findings.json").read_text())["findings"]) for name in ("earlier-1", "")
    ]
    assert counts == [1, 0]


def adam_in_half(model):
    return model.half(), torch.optim.Adam, lambda model, x: model(x.half() * torch.arange(4)).float().square().mean()


def overflow(model):
    return model, torch.optim.SGD, lambda model, x: model(x * 1e6).float().square().mean()


def root_of_zero(model):
    return model, torch.optim.SGD, lambda model, x: (model(x) * 0).float().sqrt().mean()


@pytest.mark.parametrize("fault", [adam_in_half, overflow, root_of_zero])
def test_the_class_gives_the_commands_finding(tmp_path, fault):
    def run(watched):
        torch.manual_seed(0)
        model, kind, loss_fn = fault(nn.Sequential(nn.Linear(4, 4)))
        optimiser = kind(model.parameters(), 1e-3)
        watch = nanbench.Watch(model, loss_fn, folder=tmp_path / "own") if watched else None
        for _ in range(3):
            batch = torch.randn(4, 4)
            watch and watch.before(batch)
            with nanbench.autocast("fp16"):
                loss = loss_fn(model, batch)
            loss.backward()
            watch and watch.after(loss)
            optimiser.step()
            optimiser.zero_grad()

    with nanbench.watch(tmp_path) as running:
        run(watched=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(watched=True)
    (finding,) = running.findings.findings
    (said,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
    wanted = [
        line for line in str(finding).splitlines() if line.startswith(("nanbench,", "  where", "  line", "  in fp32"))
    ]
    assert len(wanted) == 4 and set(wanted) <= set(said.splitlines())
