"""The watch's checks at each event of a run. While all is well they cost a few sums for each update."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from nanbench.diagnosis.state import is_finite, nonfinite_among, sum_is_finite
from nanbench.precision.wrappers import is_distributed
from nanbench.watching import optimiser_step
from nanbench.watching.inquiry import Case
from nanbench.watching.mending import spoilt_buffers
from nanbench.watching.optimiser_step import weights_of
from nanbench.watching.replaying import unnoticed
from nanbench.watching.reporting import Reporter
from nanbench.watching.tape import Node, Output, Tape
from nanbench.watching.triage import Clip, Root, Triage

_ALWAYS_TRACED = 8  # failures of a kind; after those, only the 16th, the 32nd and so on
_AUDITED_EVERY = 256  # updates, for underflow; before that, the 1st, the 2nd, the 4th and so on
_MOST_ROOTS, _MOST_UPDATES_KEPT = 1024, 3


@dataclass
class _Update:
    roots: list[Root] = field(default_factory=list)
    clip: Clip | None = None
    failed: bool = False  # and has been looked into
    dropped: bool = False
    ended: bool = False  # though a second optimizer may still step on the same gradients


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


class Session:
    def __init__(self, reporter: Reporter) -> None:
        self.tape, self.reporter = Tape(), reporter
        self.triage = Triage(self.tape, reporter, self._trained)
        self.steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by optimizer
        self._update, self._step = _Update(), 1
        self._failures: Counter[str] = Counter()
        self._known_bad: set[int] = set()  # weights that were not finite before their first step
        self._wrecked = False  # the weights are spoilt, so every failure only follows from that
        self._has_trained = False

    def backward(self, root: Root | None) -> None:
        """After the backward pass."""
        self._current().roots += [root] if root else []
        if not self._has_trained:
            self._has_trained = True
            self.reporter.ledger.note()
        if not self.steps or len(self._update.roots) >= _MOST_ROOTS:  # the script updates its weights by hand
            modules = {call.callee for call in self.tape.module_calls() if isinstance(call.callee, nn.Module)}
            self._check([weight for module in modules for weight in module.parameters()], stepping=False)
            self._end(None)

    def clipped(self, norm: Tensor, location: str | None) -> None:
        self._update.clip = Clip(norm, location)

    def before_step(self, optimiser: Any, *, scaler_guards: bool) -> bool:
        """Returns whether the gradients are finite. Under --mend it takes away those of an update that is dropped."""
        weights, self._step = weights_of(optimiser), self.steps.get(optimiser, self._step - 1) + 1
        if self._step == 1:
            self._known_bad |= set(map(id, nonfinite_among(weights)))
        finite = self._check(weights, stepping=not scaler_guards)
        if self._update.dropped and not scaler_guards:
            for weight in weights:
                weight.grad = None
        return finite

    def after_step(self, optimiser: Any, location: str | None, *, had_finite_gradients: bool) -> None:
        weights = weights_of(optimiser)
        spoilt = nonfinite_among(
            [weight for weight in weights if weight.grad is not None and id(weight) not in self._known_bad]
        )
        if spoilt and had_finite_gradients and not (self._wrecked or self._update.failed):
            names = {id(weight): name for name, weight in self.triage.model([]).named_parameters()}
            with unnoticed():
                diagnosis = optimiser_step.of_step(optimiser, spoilt[0], names.get(id(spoilt[0]), "a weight"), location)
            self._conclude(Case("optimizer", diagnosis))
        self._wrecked = bool(spoilt or (self._wrecked and nonfinite_among(self._trained())))
        self._end(optimiser)

    def before_zeroing(self, find_weights: Callable[[], list[Tensor]], optimiser: Any) -> None:
        """A script that finds its gradients non-finite may skip the step, and only clear them."""
        weights = [] if self._update.ended or not self._update.roots else find_weights()
        has_gradients = any(weight.grad is not None for weight in weights)
        if has_gradients and (not self._check(weights, stepping=False) or len(self.steps) <= 1):
            self._end(optimiser)

    def saw(self, output: Output) -> None:
        """A loss that the script has read, or a model's output without gradients, is not finite."""
        is_training = output.node.regions.gradients
        if output.node.update != self.tape.update or (is_training and self._current().failed):
            return
        if self._is_worth_tracing("loss" if is_training else "output"):
            mended = self._conclude(self.triage.of_calls([output], "loss" if is_training else "output"))
            if is_training:
                self._update.failed, self._update.dropped = True, mended

    def raised(self, node: Node, place: int | None = None, *, backward: bool = False) -> bool:
        """Returns whether the model has been mended, so that the call can be made again."""
        case = (
            self.triage.of_calls([(node, place)], "exception", backward=backward)
            if self._is_worth_tracing("raised")
            else None
        )
        if case and case.proven is None:  # an exception leaves no update to drop
            case = replace(case, droppable=False)
        return self._conclude(case)

    def finish(self) -> None:
        self.reporter.only_report()
        self.before_zeroing(self._trained, None)
        self.reporter.finish()

    def _trained(self) -> list[Tensor]:
        return [weight for optimiser in self.steps for weight in weights_of(optimiser)]

    def _current(self) -> _Update:
        self._update = _Update() if self._update.ended else self._update
        return self._update

    def _end(self, optimiser: Any) -> None:
        for each in [optimiser] if optimiser is not None and optimiser in self.steps else list(self.steps)[:1]:
            self.steps[each] += 1
        self._step = min(filter(None, self.steps.values()), default=self._step) + 1
        self._update.ended, self._update.clip = True, None
        self.tape.next_update(kept=min(_MOST_UPDATES_KEPT, max(0, len(self.steps) - 1)))

    def _check(self, weights: list[Tensor], *, stepping: bool) -> bool:
        """Returns whether their gradients are finite."""
        update, calls = self._update, self.tape.module_calls()
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        losses, clip = [root.loss for root in update.roots], update.clip
        is_sound = sum_is_finite([*losses, *([clip.norm] if clip else []), *gradients])
        bad = [] if is_sound else nonfinite_among(gradients)
        if update.failed or self._wrecked:
            return not bad
        if bad or not (is_sound or all(map(is_finite, losses))):
            self._of_update(bad, calls, stepping=stepping)
        elif owners := _calls_that_spoilt_buffers(calls):
            if self._is_worth_tracing("buffers"):
                update.dropped = self._conclude(self.triage.of_calls([(call, None) for call in owners], "buffers"))
        elif clip and not (is_sound or is_finite(clip.norm)):
            self._conclude(Case("clip", optimiser_step.of_zeroing_clip(clip.norm.dtype, clip.location)))
        elif self._may_underflow(gradients):
            self._conclude(self.triage.of_underflow(update.roots))
        return not bad

    def _of_update(self, bad: list[Tensor], calls: list[Node], *, stepping: bool) -> None:
        update = self._update
        update.failed = True
        is_shared = (
            bool(bad)
            and is_distributed()
            and any(isinstance(call.callee, nn.parallel.DistributedDataParallel) for call in calls)
        )
        if not self.reporter.causes or (is_shared and self.reporter.is_mending) or self._is_worth_tracing("update"):
            case = self.triage.of_update(update.roots, bad, update.clip, stepping=stepping)
            update.dropped = self._conclude(case, shared=is_shared)

    def _may_underflow(self, gradients: list[Tensor]) -> bool:
        if self.reporter.causes or not (_is_power_of_two(self._step) or self._step % _AUDITED_EVERY == 0):
            return False
        dense = [gradient for gradient in gradients if not gradient.is_sparse]
        return 2 * sum(int(gradient.count_nonzero()) for gradient in dense) < sum(
            gradient.numel() for gradient in dense
        )

    def _is_worth_tracing(self, kind: str) -> bool:
        self._failures[kind] += 1
        count, could_mend = self._failures[kind], self.reporter.is_mending and not self.reporter.has_unmended_cause
        return not self._wrecked and (could_mend or count <= _ALWAYS_TRACED or _is_power_of_two(count))

    def _conclude(self, case: Case | None, *, shared: bool = False) -> bool:
        needs_model = shared and self.reporter.is_mending
        model = case.replay.model if case and case.replay else self.triage.model([]) if needs_model else None
        return self.reporter.conclude(self._step, case, model, self.tape.module_calls(), shared=shared)


def _calls_that_spoilt_buffers(calls: list[Node]) -> list[Node]:
    buffers = {
        id(now): now for call in calls for table, name, _ in call.buffers if (now := table.get(name)) is not None
    }
    if sum_is_finite([buffer for buffer in buffers.values() if buffer.is_floating_point()]):
        return []
    tables = {id(shot.table) for shot in spoilt_buffers(calls)}
    return [call for call in calls if any(id(shot.table) in tables for shot in call.buffers)]
