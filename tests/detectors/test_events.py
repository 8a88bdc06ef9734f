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

    def withdraw(self, finding, reason):
        self.findings.remove(finding)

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


@pytest.mark.parametrize(("later", "gradient", "losses"), [(4.0, 1.0, [4, 4, 4]), (2.0, math.inf, [1, 1, 1])])
def test_a_factor_is_part_of_the_loss_until_it_falls_after_an_overflow(later, gradient, losses):
    loop = Loop()
    for scale, own_gradient in ((4.0, 1.0), (4.0, gradient), (later, 1.0)):
        loop.backward(gradient=own_gradient, scale=scale, is_scale_a_guess=True)
        loop.step()
    assert loop.curve("loss") == losses


def learning(update):
    return 0.1 + 3 * 0.95**update


def too_fast(*spans):
    return lambda update: (3, 1, 1) if any(update in span for span in spans) else (learning(update), 1, 0.1)


# Each gives an update's loss, gradient and learning rate.
COURSES = {
    "healthy": (None, lambda update: (learning(update), 1, 0.1)),
    "a harder curriculum": (None, lambda update: (learning(update) + 2 * (update > 100), 1, 0.1)),
    "one hard batch": (None, lambda update: (learning(update) * (1 + 50 * (update == 100)), 1, 0.1)),
    "a blow-up": ("diverged", lambda update: (learning(update) * 10.0 ** min(max(update - 100, 0), 8), 1, 0.1)),
    "a spike": ("diverged", lambda update: (learning(update) + 3 * (update > 100), 1 + 500 * (update == 100), 0.1)),
    "a higher rate": ("diverged", too_fast(range(101, 999))),
    "frozen": ("diverged", lambda update: (3, 0, 0.1) if update > 100 else (learning(update), 1, 0.1)),
    "no gradient": ("lost_update", lambda update: (3, 0, 0.1)),
    "a loss that vanishes": ("lost_update", lambda update: (0, 0, 0.1) if update > 20 else (learning(update), 1, 0.1)),
}


def followed(course, updates, own_scale=None):
    loop = Loop()
    for update in range(1, updates + 1):
        loss, gradient, rate = course(update)
        loop.optimizer.param_groups[0]["lr"] = rate
        scale = own_scale and own_scale(update)
        loop.backward(float(loss), float(gradient * (scale or 1)), scale=scale, is_scale_a_guess=bool(scale))
        loop.step()
    return loop


def findings_of(course, updates):
    return followed(course, updates).outlet.findings


@pytest.mark.parametrize("name", COURSES)
def test_the_course_of_the_loss_decides_the_finding(name):
    kind, course = COURSES[name]
    assert [each.kind for each in findings_of(course, 229)] == ([kind] if kind else [])


def test_a_divergence_stands_only_while_the_loss_is_away_from_its_level():
    course = too_fast(range(101, 260), range(501, 999))
    (first,), between, (second,) = (findings_of(course, updates) for updates in (259, 500, 700))
    assert 101 < first.step < 260 and between == [] and 501 < second.step < 700
    assert (first.diagnosis.precision, first.diagnosis.fails_in_fp32) == ("fp32", True)


@pytest.mark.parametrize("name", ["healthy", "a higher rate", "a spike"])
@pytest.mark.parametrize("doubles_at", [60, 220])
def test_a_scale_that_shows_itself_late_changes_no_curve_and_no_finding(name, doubles_at):
    course = COURSES[name][1]
    plain = followed(course, 300)
    scaled = followed(course, 300, lambda update: 128.0 * (1 + (update >= doubles_at)))
    assert [each.step for each in scaled.outlet.findings] == [each.step for each in plain.outlet.findings]
    for curve in ("loss", "gradient norm"):
        assert scaled.curve(curve) == pytest.approx(plain.curve(curve))


def test_a_blow_up_is_not_withdrawn_when_the_dead_model_has_a_low_loss():
    def course(update):
        return learning(update) * 10.0 ** (update - 100 if 100 < update < 109 else 0), 1, 0.1

    assert [each.kind for each in findings_of(course, 400)] == ["diverged"]
