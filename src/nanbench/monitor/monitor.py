"""The one engine behind `nanbench watch`, `nanbench.watch` and `Watch`. It hands each event to its model's training."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

from torch import Tensor

from nanbench.capture import events
from nanbench.capture.events import Event, Reply
from nanbench.capture.ranks import own_rank
from nanbench.capture.tape import Tape
from nanbench.detectors.observations import weights_of
from nanbench.monitor.drawing import Drawing
from nanbench.monitor.outlets import Setup
from nanbench.monitor.training import Training

_ESTABLISHED = 16  # updates, after which a new optimizer for the same weights begins a new training
_COMPILED = "compiled code was left alone, so growth and accuracy were not checked. No step failed."
_ALL_FP32 = "this run was all fp32, so half precision was not checked. Without a GPU, add --emulate fp16."


class Monitor:
    """State belongs to a model and its optimizer. So a fold, or a notebook's next cell, starts afresh."""

    def __init__(self, setup: Setup, tape: Tape | None = None) -> None:
        self._setup = setup
        self._tape = tape or Tape()
        self._unused: WeakSet[Any] = WeakSet()
        self._drawing = Drawing(setup)
        self._trainings: list[Training] = []  # those that have taken a backward pass, and whose weights still exist
        self._recoveries: deque[bool] = deque(maxlen=256)
        self._has_trained = False
        self.current = self._new_training()

    def handle(self, event: Event) -> Reply | None:
        match event:
            case events.NewOptimizer(optimizer):
                self._add_optimizer(optimizer)
                return None
            case events.Exit():
                self._end_with(event, self.current)
                return None
            case events.Forward(has_gradients=True):
                self._turn_to_forward(event.weights)
            case events.BackwardStarts(backward):
                self._turn_to_backward(backward.trained_weights)
            case events.StepStarts(optimizer):
                self._turn_to_step(optimizer)
            case events.ZeroGrad(optimizer) if optimizer is not None:
                return next((each for each in self._trainings if optimizer in each.steps), self.current).handle(event)
        reply = self.current.handle(event)
        self._drawing.after_event(self.current)
        return reply

    def observing(self, *, modules: bool = True) -> AbstractContextManager[None]:
        return self.current.sampler.observing(modules=modules)

    def unobserved(self) -> AbstractContextManager[object]:
        return self.current.sampler.unobserved()

    def note(self, text: str) -> None:
        self._setup.outlet.note(text)

    @property
    def is_replaying(self) -> bool:
        return any(each.responder.is_replaying for each in (self.current, *self._trainings))

    @property
    def is_dropping(self) -> bool:
        mender = self.current.responder.mender
        return bool(mender and mender.writer.is_dropping)

    def _new_training(self) -> Training:
        return Training(self._setup, self._tape, self._unused, self._drawing.after_update)

    def _owners(self, weights: Iterable[Tensor]) -> list[Training]:
        given = list(weights)
        return [each for each in self._trainings if any(weight in each.weights for weight in given)]

    def _turn_to_forward(self, weights: Iterable[Tensor]) -> None:
        """A model that is new between two updates may begin a training of its own. Its backward pass will tell."""
        given = list(weights)
        owners = self._owners(given)
        if owners:
            self.current = owners[0]
            return
        is_free = self.current in self._trainings and self.current.is_between_updates
        if is_free and any(weight.requires_grad for weight in given):
            self.current = self._new_training()

    def _turn_to_backward(self, weights: list[Tensor]) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._setup.outlet.saw_training(own_rank())
        owners = self._owners(weights)
        if owners:
            self._join(owners)
        elif weights and self.current in self._trainings:
            self.current = self._new_training()
        if self.current not in self._trainings:
            for earlier in self._trainings[-1:]:  # so that it lets go of a model whose last failure still waits
                self._end_with(events.Exit(), earlier)
            self._retire([each for each in self._trainings if not each.weights])
            self._trainings.append(self.current)
        self.current.weights.update(weight for weight in weights if weight not in self.current.weights)

    def _turn_to_step(self, optimizer: Any) -> None:
        if len(self._trainings) > 1 or self.current not in self._trainings:
            steps_it = [each for each in self._trainings if optimizer in each.steps]
            self._join(self._owners(weights_of(optimizer)) or steps_it)

    def _join(self, owners: list[Training]) -> None:
        """The oldest takes in the others."""
        if not owners:
            return
        self.current, *others = owners
        for other in others:
            self.current.weights.update(other.weights)
            if not other.run.update.is_clean:
                self.current.run.update = other.run.update
        self._retire(others)

    def _add_optimizer(self, optimizer: Any) -> None:
        self._unused.add(optimizer)
        over = [each for each in self._owners(weights_of(optimizer)) if each.run.step > _ESTABLISHED]
        self._retire(over)
        if self.current in over:
            self.current = self._new_training()

    def _retire(self, trainings: list[Training]) -> None:
        for training in trainings:
            self._trainings.remove(training)
            self._end_with(events.Exit(), training)
            self._drawing.keep(training)
            responder = training.responder
            recovered = responder.mender.recovery.has_recovered() if responder.mender else None
            if responder.mender and responder.mender.recovery.has_begun and responder.has_open_failure:
                recovered = False
            self._recoveries += [] if recovered is None else [recovered]

    @staticmethod
    def _end_with(event: events.Exit, training: Training) -> None:
        """The training may yet go on, as when a notebook has caught the exception."""
        training.responder.is_ending = True
        try:
            training.handle(event)
        finally:
            training.responder.is_ending = False

    def finish(self) -> None:
        """The run is over."""
        last = self.current if self.current in self._trainings or not self._trainings else self._trainings[-1]
        if self.current not in self._trainings:
            self._end_with(events.Exit(), self.current)
        self._retire(list(self._trainings))
        if self._has_trained or self.current.responder.reports:
            recovered = all(self._recoveries) if self._recoveries else None
            self._setup.outlet.finish(recovered, self._unchecked(last))
            self._drawing.draw()

    def _unchecked(self, training: Training) -> str | None:
        sampler = training.sampler
        if not sampler.may_sample:
            return _COMPILED
        if sampler.precision == "fp32" and sampler.dtypes and not self._setup.is_emulated:
            return _ALL_FP32
        return None
