"""`nanbench.Watch`: three lines in a user's own loop. It patches nothing, and only sends the monitor its events."""

import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nanbench.capture import events
from nanbench.capture.backward import BackwardPass, BackwardStart
from nanbench.capture.ranks import Ranks, own_rank
from nanbench.capture.recorder import forward_event
from nanbench.capture.tape import AutocastState, Node, Output, Tape
from nanbench.detectors.observations import weights_of
from nanbench.diagnosis.ranges import ModuleRange, RangeMeter
from nanbench.diagnosis.reruns import LossFunction
from nanbench.findings.finding import Finding
from nanbench.findings.ledger import Tally
from nanbench.findings.page import Curves
from nanbench.findings.verdict import verdict_on
from nanbench.monitor.monitor import Monitor
from nanbench.monitor.outlets import Setup
from nanbench.precision import emulation
from nanbench.precision.policy import arithmetic, dtype_of, weights_dtype
from nanbench.torch_compat import private
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.wrappers import unwrapped
from nanbench.tracing.sites import users_line


class _Warnings:
    """This outlet gives each finding as a warning, and keeps what `after` must return or raise."""

    def __init__(self, folder: Path) -> None:
        self.saved: Path | None = None
        self.failed_at: int | None = None
        self.reason = "a step failed"
        self._folder = folder
        self._has_verdict = False
        self._said: set[object] = set()
        self._course: list[str] = []

    def note(self, text: str) -> None:
        warnings.warn(f"nanbench: {text}", RuntimeWarning, stacklevel=2)

    def tell(self, finding: Finding) -> None:
        if finding.is_failure:
            self.reason = f"a non-finite value reached the {finding.diagnosis.spoilt}"
            self.reason = finding.heading if finding.stage == "stall" else self.reason
        if finding.incident:
            self.saved = self._folder / Path(finding.incident).name
        if finding.incident or finding.identity not in self._said:
            verdict = None if self._has_verdict else verdict_on([finding], self._course)
            self._has_verdict |= verdict is not None
            self._said.add(finding.identity)
            where = f"\nThe step is saved in {self.saved}." if finding.incident else ""
            text = f"{verdict}\n{finding}" if verdict else str(finding)
            warnings.warn(f"{text}{where}", RuntimeWarning, stacklevel=2)

    def withdraw(self, finding: Finding, reason: str) -> None:
        self._said.discard(finding.identity)
        self._has_verdict = False
        self.note(reason)

    def fail(self, step: int, *, is_ending: bool) -> None:
        self.failed_at = step

    def saw_training(self, rank: int | None) -> None: ...

    def describe(self, course: list[str]) -> None:
        self._course = course

    def tell_mend(self, finding: Finding, step: int) -> None: ...

    def tally(self, changes: Sequence[Tally]) -> None: ...

    def draw(self, curves: Curves) -> None: ...

    def finish(self, recovered: bool | None, unchecked: str | None) -> None: ...


class Watch:
    """Call `before(batch)` ahead of the forward pass, and `after(loss)` between the backward pass and the step.

    Given `loss_fn`, each incident is diagnosed on the spot. `scaler` is a GradScaler, or anything with its
    `get_scale()`. With `stop`, a failure raises FloatingPointError, on every rank together. Headroom is sampled
    every `sample_every` steps, and the latest sample is in `headroom`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None = None,
        *,
        precision: str = "fp16",
        scaler: Any = None,
        folder: str | os.PathLike[str] = "incidents",
        max_incidents: int = 3,
        stop: bool = False,
        sample_every: int | None = 200,
    ) -> None:
        dtype_of(precision)
        self.headroom: dict[str, ModuleRange] = {}
        self._given = model
        self._model = unwrapped(model)
        self._loss_fn = loss_fn or _without_loss_fn
        self._precision = precision
        self._scaler = scaler
        self._folder = Path(folder)
        self._stop = stop
        self._sample_every = sample_every
        self._outlet = _Warnings(self._folder)
        self._tape = Tape()
        setup = Setup(
            outlet=self._outlet,
            incidents=self._folder,
            most_incidents=max_incidents,
            may_sample=bool(sample_every),
            has_page=False,
            model=self._model,
            precision=precision,
        )
        self._monitor = Monitor(setup, self._tape)
        self._sampling = ExitStack()
        self._meter: RangeMeter | None = None
        self._call: Node | None = None
        self._step = 0
        self._emulated_blocks = 0
        self._follow_optimizers()

    def before(self, batch: Any) -> None:
        self._sampling.close()  # in case the last step never reached `after`
        self._step += 1
        self._emulated_blocks = emulation.blocks_entered()
        call = self._tape.begin(partial(self._loss_fn, self._model), (batch,), {}, opaque=True, random=True)
        call.name = "loss_fn"
        self._tape.note_modules(call, [self._given])
        call.ranks = None  # the ranks never wait for each other, but to stop
        self._call = call
        self._meter = None
        self._monitor.handle(events.ZeroGrad(None, None))  # which it cannot see, and takes on trust
        self._monitor.handle(forward_event(call, self._tape, self._step))
        if self._sample_every and self._step % self._sample_every == 0:
            self._meter = RangeMeter(dtype_of(self._precision))
            self._sampling.enter_context(self._meter.measuring(self._model))
            self._monitor.current.sample_now()
        self._sampling.enter_context(self._monitor.observing())

    def after(self, loss: Tensor) -> Path | None:
        """Returns the incident's folder, if this step failed and was saved."""
        self._sampling.close()
        if self._call is None:
            raise RuntimeError("Call watch.before(batch) ahead of each forward pass.")
        call = self._call
        self._call = self._outlet.saved = None
        with self._arithmetic():
            call.autocast = AutocastState.now()
        start = BackwardStart(Output(call, 0), AutocastState((None, None), False, True), [call])
        backward = BackwardPass(loss.detach(), self._tape.parts(self._given).weights, self._scale(), start=start)
        self._monitor.handle(events.BackwardStarts(backward))
        self._monitor.handle(events.Backward(backward))
        failed_at = self._outlet.failed_at
        self._outlet.failed_at = None
        if self._meter and failed_at is None:
            self.headroom = self._meter.ranges()
        if self._stop and self._has_any_rank_failed(failed_at is not None, loss.device):
            reason = "another rank failed" if failed_at is None else self._outlet.reason
            raise FloatingPointError(
                f"Step {failed_at or self._step}: {reason}. See {self._outlet.saved or self._folder}."
            )
        return self._outlet.saved

    def _has_any_rank_failed(self, has_failed: bool, device: torch.device) -> bool:
        if own_rank() is None:
            return has_failed
        return Ranks(getattr(self._given, "process_group", None), device, is_sharded=False).anywhere(has_failed)

    def _arithmetic(self) -> AbstractContextManager[None]:
        """On a CPU, torch's own autocast rounds in other places than `nanbench.autocast`."""
        weight = next(self._model.parameters(), torch.empty(0))
        is_whole = weight.dtype in HALF_DTYPES and weights_dtype(self._model) in HALF_DTYPES
        is_emulated = self._emulated_blocks != emulation.blocks_entered()
        return arithmetic(self._precision, whole_model=is_whole, device=weight.device, emulated=is_emulated)

    def _scale(self) -> Tensor | float | None:
        if not (self._scaler and getattr(self._scaler, "is_enabled", lambda: True)()):
            return None
        on_device = private.scale_on_device(self._scaler)
        if isinstance(on_device, Tensor):
            return on_device.clone()
        return float(self._scaler.get_scale())

    def _follow_optimizers(self) -> None:
        """torch's hooks are global, so they hold this watch weakly and go with it."""
        own = weakref.ref(self)

        def hook(event_of: Callable[[Any], events.Event], optimizer: Any, *_: Any) -> None:
            watch = None if torch.compiler.is_compiling() else own()
            if watch and watch._is_trained_by(optimizer):
                watch._monitor.handle(event_of(optimizer))

        def starts(optimizer: Any) -> events.Event:
            return events.StepStarts(optimizer, is_guarded=private.fused_step_may_skip(optimizer))

        before = register_optimizer_step_pre_hook(partial(hook, starts))
        after = register_optimizer_step_post_hook(partial(hook, lambda each: events.Step(each, users_line())))
        weakref.finalize(self, before.remove)
        weakref.finalize(self, after.remove)

    def _is_trained_by(self, optimizer: Any) -> bool:
        trained = self._monitor.current.weights
        is_free = self._call is None and not self._monitor.is_replaying
        return is_free and any(weight in trained for weight in weights_of(optimizer))


def _without_loss_fn(model: nn.Module, batch: Any) -> Tensor:
    raise RuntimeError("the Watch was given no loss_fn")
