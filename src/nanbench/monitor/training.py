"""The training of one model: from its events to updates, and from each update to its detectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass
from nanbench.capture.events import Event, Reply
from nanbench.capture.tape import Node, Tape
from nanbench.detectors import DETECTORS
from nanbench.detectors.detector import Run
from nanbench.detectors.observations import MeasuredClip, State, Stepped, Update, weights_of
from nanbench.diagnosis.triage import Triage
from nanbench.monitor.measuring import PassMeter, measure_output
from nanbench.monitor.outlets import Setup
from nanbench.monitor.readings import Readings, norms
from nanbench.monitor.recording import Recording
from nanbench.monitor.responding import Responder
from nanbench.monitor.sampling import Sampler
from nanbench.monitor.steps import Steps
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.sharding import whole_weights
from nanbench.tracing.state import is_finite
from nanbench.tracing.weak import WeakIdSet, WeakList

_MOST_UNREAD = 16
_MOST_CALLS = 64  # of different modules, that are kept of one update


class Training:
    """Models that share a backward pass or an optimizer have one training. Any other model has its own."""

    def __init__(self, setup: Setup, tape: Tape, unused: WeakSet[Any], at_end: Callable[["Training"], None]) -> None:
        """`unused` has the optimizers that no training has seen step. `at_end` is called after each update."""
        self.run = Run(tape.provenance)
        self.weights: WeakIdSet[Tensor] = WeakIdSet()
        self.steps = Steps()
        self.detectors = [kind(self.run) for kind in DETECTORS]
        self.sampler = Sampler(self.run, self.detectors, may_sample=setup.may_sample)
        self.recording = Recording(self.run)
        self.responder = Responder(setup, self.run, self.detectors, self._triage, self._trained)
        self._setup = setup
        self._tape = tape
        self._unused = unused
        self._at_end = at_end
        self._readings = Readings()
        self._meter = PassMeter(self._readings)
        self._calls: WeakKeyDictionary[nn.Module, Node] = WeakKeyDictionary()  # the last of each, in this update
        self._earlier_calls: WeakKeyDictionary[nn.Module, Node] = WeakKeyDictionary()
        self._last_weights: WeakList[Tensor] = WeakList()
        self._known_bad: WeakIdSet[Tensor] = WeakIdSet()  # weights that were not finite before their first step
        self._open_pass: BackwardPass | None = None
        self._usual_passes = math.inf
        self._input_size = 0
        self._counts_itself = True

    @property
    def is_between_updates(self) -> bool:
        return not self._calls and (self.run.update.state is State.ENDED or not self.run.update.passes)

    def sample_now(self) -> None:
        self.run.ask_for_sample(0)
        self.sampler.open_if_due()

    def handle(self, event: Event) -> Reply | None:
        is_wait_free = isinstance(event, events.Exit | events.Read)  # a script that reads a number has waited itself
        self._readings.read(leaving=0 if is_wait_free else _MOST_UNREAD)
        match event:
            case events.Forward():
                self._before_forward(event)
            case events.BackwardStarts(backward):
                self._before_backward(backward)
            case events.Backward(backward):
                self._after_backward(backward)
            case events.Clip():
                self._measure_clip(event)
            case events.StepStarts(optimizer):
                self._before_step(optimizer)
            case events.Step(optimizer, location):
                self._after_step(Stepped(optimizer, self.run.step, location))
            case events.ZeroGrad(optimizer):
                self._before_zeroing(optimizer)
            case events.Evaluated():
                measure_output(self._readings, event, self.run.step, self._announce)
            case events.Saved(path):
                self.run.history.saved.append((self.run.step - 1, path))
        self._readings.read()
        self._announce(event)
        self._respond()
        reply = self.responder.after(event)
        if isinstance(event, events.Backward) and self._counts_itself and not (self.steps.optimizers or self._unused):
            self._end_update(None)  # the script updates its weights by hand
        return reply

    def _announce(self, event: Event) -> None:
        for detector in self.detectors:
            detector.hear(event)

    def _respond(self, whole: dict[int, Tensor] | None = None) -> None:
        while self.run.found:
            failure = self.run.found.pop(0)
            is_fault = self.responder.respond(failure, whole or {})
            if is_fault and failure.spoils_update and self.run.update.state is not State.ENDED:
                self._spoil(State.FAILED)

    def _spoil(self, state: State, skipped: BackwardPass | None = None) -> None:
        update = self.run.update
        if update.state is not State.FAILED:
            update.state = state
            update.is_clean = False
            update.skipped = skipped

    def _before_forward(self, event: events.Forward) -> None:
        if event.step is not None:
            self._counts_itself = False
            if self.run.update.passes and self.run.update.state is not State.ENDED:
                self._end_update(None)
            self.run.step = event.step
        if event.is_compiled:
            self.sampler.may_sample = False
        if event.has_gradients:
            self._meter.gradients_left()
            self._input_size = max(self._input_size, event.input_size)
            self.sampler.before_forward(event.input_size)
            if event.call and len(self._calls) < _MOST_CALLS:
                self._calls[event.call.modules[0]] = event.call

    def _before_backward(self, backward: BackwardPass) -> None:
        weights = list(backward.weights)
        if self._was_skipped_unseen(weights):
            self._end_update(None)
        if self.run.update.state is State.ENDED:
            self.run.update = Update()
            self.responder.begin_update()
        self._last_weights = WeakList(weights)
        self._open_pass = backward if backward.start else None
        left = self._meter.gradients_left(weights)
        self.run.update.is_clean &= not left
        for detector in self.detectors:
            detector.before_backward(weights, left)
        self.sampler.before_backward(backward.loss, self._input_size)

    def _was_skipped_unseen(self, weights: list[Tensor]) -> bool:
        """A loop with a scaler of its own may skip the step, and clear the gradients by hand."""
        update = self.run.update
        if not update.passes or update.state is State.ENDED:
            return False
        if update.state is not State.OPEN and update.passes >= self._usual_passes:
            return True
        is_cleared = all(weight.grad is None for weight in weights)
        return is_cleared and not set(map(id, self._last_weights)).isdisjoint(map(id, weights))

    def _after_backward(self, backward: BackwardPass) -> None:
        self.sampler.after_backward()
        self.run.update.passes += 1
        measured = self._meter.measure(backward)
        self.recording.add_pass(measured)
        if measured.is_skip:
            self._spoil(State.SKIPPED, backward)
        for detector in self.detectors:
            detector.measured(measured)
        if backward.ranks and backward.ranks.is_sharded:
            # No rank has a sharded model's whole weights, so all must know at once that one needs them.
            is_needed = any(self.responder.would_replay(failure) for failure in self.run.found)
            if backward.ranks.anywhere(is_needed):
                modules = (module for call in backward.calls for module in call.modules)
                self._respond(whole_weights(modules, keep=is_needed))

    def _measure_clip(self, clip: events.Clip) -> None:
        if type(clip.norm) is not Tensor:  # a sharded one would have to ask the other ranks
            return
        step = self.run.step
        were_finite = bool(self.run.update.passes) and self.run.update.is_clean

        def judge(norm: list[float], scale: list[float] | None = None) -> None:
            own_scale = scale[0] if scale else None
            measured = MeasuredClip(step, norm[0], clip.limit, own_scale, clip.norm.dtype, clip.location, were_finite)
            for detector in self.detectors:
                detector.clipped(measured)

        self._readings.send(judge, *(each.reshape(1) for each in (clip.norm, clip.scale) if each is not None))

    def _before_step(self, optimizer: Any) -> None:
        update = self.run.update
        if optimizer not in self.steps:
            self._unused.discard(optimizer)
            self._known_bad.update(weight for weight in weights_of(optimizer) if not is_finite(weight))
        has_own_loss = bool(update.passes) and update.state is not State.ENDED
        step = self.steps.begin(optimizer, self.run.step, has_own_loss=has_own_loss)
        if self._counts_itself:
            self.run.step = step
        self.run.history.is_adversarial = self.steps.are_adversarial

    def _after_step(self, step: Stepped) -> None:
        self._open_pass = None
        self.responder.after_step()
        self.run.history.step_location = step.location
        for detector in self.detectors:
            detector.stepped(step)
        weights = weights_of(step.optimizer)
        self._readings.send(partial(self._judge_weights, step, weights, self.run.update.is_clean), norms(weights))
        # These are the steps that fail by themselves, and their diagnosis needs the gradients.
        is_fragile = step.number == 1 or any(weight.dtype in HALF_DTYPES for weight in weights)
        self._readings.read(leaving=0 if is_fragile else math.inf)
        self._respond()
        self._end_update(step.optimizer)

    def _judge_weights(self, step: Stepped, weights: list[Tensor], was_clean: bool, sizes: list[float]) -> None:
        run = self.run
        self.recording.weights_norm = math.hypot(*sizes)
        bad = []
        if math.isfinite(self.recording.weights_norm):
            self.sampler.weights_measured(weights, sizes)
        else:
            suspects = (weight for weight, size in zip(weights, sizes, strict=True) if not size < math.inf)
            bad = [weight for weight in suspects if weight not in self._known_bad and not is_finite(weight)]
        if bad and was_clean and not run.is_wrecked:
            for detector in self.detectors:
                detector.weights_spoilt(step, bad)
            self._respond()
        run.is_wrecked = bool(bad) or (run.is_wrecked and not all(map(is_finite, self._trained())))

    def _before_zeroing(self, optimizer: Any | None) -> None:
        """A script that finds its gradients non-finite may skip the step, and only clear them."""
        update = self.run.update
        is_the_only_one = optimizer is not None and len(self.steps.optimizers) + len(self._unused) <= 1
        if update.passes and update.state is not State.ENDED and (update.state is not State.OPEN or is_the_only_one):
            self._end_update(optimizer)

    def _end_update(self, optimizer: Any | None) -> None:
        run = self.run
        if optimizer is not None and run.update.passes and run.update.state is State.OPEN:
            self._usual_passes = run.update.passes
        run.update.state = State.ENDED
        rate = optimizer.param_groups[0].get("lr", math.nan) if optimizer is not None else math.nan
        if isinstance(rate, Tensor):
            rate = self._readings.wait_for(rate.reshape(()))[0]
        is_recorded = optimizer is None or self.steps.is_first_loss(optimizer)
        if self.recording.end_update(run.step, rate, self._input_size, is_recorded=is_recorded):
            for detector in self.detectors:
                detector.updated()
        self._respond()
        self._at_end(self)
        self._input_size = 0
        if self._calls:
            self._earlier_calls = self._calls
            self._calls = WeakKeyDictionary()
        run.step = self.steps.end(optimizer, run.step) if self._counts_itself else run.step + 1
        self._tape.next_update()
        self.responder.end_update()
        self.sampler.open_if_due()

    def _trained(self) -> list[Tensor]:
        return [weight for each in (*self.steps.optimizers, *self._unused) for weight in weights_of(each)]

    def _triage(self) -> Triage:
        return Triage(
            provenance=self._tape.provenance,
            step=self.run.step,
            precision=self._setup.precision or self.sampler.precision,
            weights=list(self.weights),
            recent_calls=[*self._earlier_calls.values(), *self._calls.values()],
            last_pass=self._open_pass,
            has_scaler=self.recording.has_scaler,
            may_change_weights=any(weight in self.weights for weight in self._trained()),
            model=self._setup.model,
        )
