"""The monitor on lists of events, with no script and no process."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.detectors.observations import State
from nanbench.monitor.monitor import Monitor
from nanbench.monitor.outlets import Setup


class Outlet:
    def __init__(self):
        self.findings, self.curves = [], {}
        self.tell, self.draw = self.findings.append, self.curves.update

    def __getattr__(self, name):
        return lambda *_, **__: None


class Loop:
    def __init__(self):
        self.weight, self.outlet = nn.Parameter(torch.ones(2)), Outlet()
        self.optimizer = torch.optim.SGD([self.weight], 0.1)
        self.monitor = Monitor(Setup(self.outlet, Path("unused"), may_sample=False))
        self.send(events.NewOptimizer(self.optimizer))

    def send(self, *some):
        for event in some:
            self.monitor.handle(event)
        return self.monitor.current.run.update.state

    def backward(self, loss=1.0, gradient=1.0, **scaling):
        backward = BackwardPass(torch.tensor(loss), [self.weight], **scaling)
        self.send(events.ZeroGrad(self.optimizer, None))
        self.weight.grad = None
        self.send(events.Forward([self.weight], 1), events.BackwardStarts(backward))
        self.weight.grad = torch.full((2,), gradient)
        return self.send(events.Backward(backward))

    def step(self):
        return self.send(events.StepStarts(self.optimizer, is_guarded=True), events.Step(self.optimizer, None))

    def curve(self, name):
        self.monitor.finish()
        return [value for _, value in self.outlet.curves[name]]


def test_an_update_is_open_skipped_or_ended():
    loop = Loop()
    states = [loop.backward(scale=4.0), loop.step(), loop.backward(gradient=math.inf, scale=8.0), loop.step()]
    assert states == [State.OPEN, State.ENDED, State.SKIPPED, State.ENDED]
    assert (loop.monitor.current.run.step, loop.outlet.findings) == (3, [])


@pytest.mark.parametrize(
    ("norm", "scale", "expected"),
    [(math.inf, None, [("nonfinite", 3)]), (500.0, 1024.0, [("lost_update", 3)]), (500.0, None, [])],
)
def test_what_clipping_does_wrong(norm, scale, expected):
    loop = Loop()
    for step in (1, 2, 3):
        loop.backward()
        loop.send(events.Clip(torch.tensor(norm if step == 3 else 0.5), 1, scale and torch.tensor(scale), "train.py:9"))
        loop.step()
    assert [(each.kind, each.step) for each in loop.outlet.findings] == expected


@pytest.mark.parametrize(("later", "gradient", "losses"), [(4.0, 1.0, [4, 4, 4]), (2.0, math.inf, [1])])
def test_a_factor_is_part_of_the_loss_until_it_falls_after_an_overflow(later, gradient, losses):
    loop = Loop()
    for scale, own_gradient in ((4.0, 1.0), (4.0, gradient), (later, 1.0)):
        loop.backward(gradient=own_gradient, scale=scale, is_scale_a_guess=True)
        loop.step()
    assert loop.curve("loss") == losses


def learning(update):
    return 0.1 + 3 * 0.95**update


# Each gives an update's loss, gradient and learning rate.
COURSES = {
    "healthy": (None, lambda update: (learning(update), 1, 0.1)),
    "a harder curriculum": (None, lambda update: (learning(update) + 2 * (update > 100), 1, 0.1)),
    "one hard batch": (None, lambda update: (learning(update) * (1 + 50 * (update == 100)), 1, 0.1)),
    "a blow-up": ("diverged", lambda update: (learning(update) * 10.0 ** min(max(update - 100, 0), 8), 1, 0.1)),
    "a spike": ("diverged", lambda update: (learning(update) + 3 * (update > 100), 1 + 500 * (update == 100), 0.1)),
    "a higher rate": ("diverged", lambda update: (3, 1, 1) if update > 100 else (learning(update), 1, 0.1)),
    "frozen": ("diverged", lambda update: (3, 0, 0.1) if update > 100 else (learning(update), 1, 0.1)),
    "no gradient": ("lost_update", lambda update: (3, 0, 0.1)),
    "a loss that vanishes": ("lost_update", lambda update: (0, 0, 0.1) if update > 20 else (learning(update), 1, 0.1)),
}


@pytest.mark.parametrize("name", COURSES)
def test_the_course_of_the_loss_decides_the_finding(name):
    kind, course = COURSES[name]
    loop = Loop()
    for update in range(1, 230):
        loss, gradient, rate = course(update)
        loop.optimizer.param_groups[0]["lr"] = rate
        loop.backward(float(loss), float(gradient))
        loop.step()
    assert [each.kind for each in loop.outlet.findings] == ([kind] if kind else [])
