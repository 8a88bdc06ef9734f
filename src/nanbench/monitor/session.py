"""The command's front end of the monitor: from a script's calls to updates, and from a failed one to its replay."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nanbench.detectors.detector import Clipping, Notice, Step, weights_of
from nanbench.diagnosis.exceptions import DEVICE_ASSERTION, first_line, shows_a_failure
from nanbench.diagnosis.reruns import graph_nodes
from nanbench.diagnosis.state import is_finite
from nanbench.findings.diagnosis import Diagnosis
from nanbench.monitor import inquiry, optimizer_step
from nanbench.monitor.inquiry import Case
from nanbench.monitor.launching import Options
from nanbench.monitor.models import Models
from nanbench.monitor.monitor import Ending, Monitor, Pass
from nanbench.monitor.ranks import whole_weights
from nanbench.monitor.replaying import unnoticed
from nanbench.monitor.responder import Responder
from nanbench.monitor.roots import Root, depends_on_scale
from nanbench.monitor.tape import Constant, Node, Output, Tape
from nanbench.monitor.triage import Triage

_ALWAYS_TRACED = 8  # failures of a kind; after those, only the 16th, the 32nd and so on
_DRAWN_EVERY = 512  # updates
_SPOILT = {
    Ending.LOSS: "loss",
    Ending.GRADIENTS: "gradients",
    Ending.DOUBTFUL_SKIP: "gradients",
    Ending.BUFFERS: "buffers",
}


@dataclass
class _Update:
    passes: list[Pass] = field(default_factory=list)  # the last few
    count: int = 0
    skipped: tuple[Root, Pass] | None = None  # a pass that overflowed under a loss scale
    clipping: Clipping | None = None
    has_failed: bool = False
    has_ended: bool = False  # though a second optimizer may still step on the same gradients


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


class Session:
    def __init__(self, options: Options) -> None:
        self.tape, self.monitor = Tape(), Monitor(self._warn)
        self.steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by optimizer
        self._leaves = WeakIdKeyDictionary()  # the weights that a backward pass was seen to reach
        self.triage = Triage(self.tape, self._trained, lambda: list(self._leaves))
        self.responder = Responder(options, self.monitor, self._trained)
        self._waits = options.mend or options.stop
        self._update, self._passes, self._usual_passes = _Update(), 0, math.inf
        self._failures: Counter[str] = Counter()
        self._known_bad: set[int] = set()  # weights that were not finite before their first step
        self._is_wrecked = False  # the weights are not finite, so every failure only follows from that
        self._calls: dict[nn.Module, Node] = {}  # the last of each model, in the update in hand
        self._last_skip: Root | None = None
        self._raised: tuple[int, Callable[[], Case | None]] | None = None  # the script may catch it, and go on
        self._with_own_loss: WeakKeyDictionary[Any, None] = WeakKeyDictionary()

    @property
    def step(self) -> int:
        return self.monitor.run.step

    def calling(self, node: Node) -> None:
        """Before a call of an outermost module."""
        self.monitor.readings.read()
        if any(self.tape.parts(module).is_compiled for module in node.modules):
            self.monitor.may_sample = False
        if node.regions.gradients:
            self._calls[node.modules[0]] = node
            self.monitor.begin_forward(
                max((each.value.numel() for each in node.sources if isinstance(each, Constant)), default=0)
            )
        self.responder.remember(node)

    def before_call(self) -> None:
        """The script has gone on from a loss that it read and found non-finite, with no backward pass."""
        if self.responder.troubles:
            self.responder.settle()

    def before_backward(self, root: Root, loss: Tensor) -> Pass:
        self._passes, self._raised = self._passes + 1, None
        if self._passes == 1:
            self.responder.reporter.saw_training()
        if _is_power_of_two(self._passes) or self._passes < 8:
            leaves = (getattr(node, "variable", None) for node in graph_nodes(loss))
            self._leaves.update((leaf, True) for leaf in leaves if isinstance(leaf, nn.Parameter))
        parts = [self.tape.parts(module) for call in root.calls for module in call.modules]
        weights = {id(weight): weight for part in parts for weight in part.weights}
        weights |= {id(each): each for node in root.nodes for each in node.sources if isinstance(each, nn.Parameter)}
        weights = weights or {id(leaf): leaf for leaf in self._leaves}
        snapshots = [call.snapshot for call in root.calls if call.snapshot]
        one = Pass(
            root.loss,
            root.scale,
            list(weights.values()),
            snapshots,
            root.scale is not None and depends_on_scale(root.nodes),
        )
        self._end_if_skipped_unseen(one)
        self.monitor.before_backward(one)
        self.responder.before_backward(root, one.weights)
        return one

    def _end_if_skipped_unseen(self, one: Pass) -> None:
        """A loop with a scaler of its own may skip the step and clear the gradients by hand."""
        update = self._update
        if update.count and not update.has_ended:
            same = set(map(id, update.passes[-1].weights)) & set(map(id, one.weights))
            is_cleared = bool(same) and all(weight.grad is None for weight in one.weights)
            if is_cleared or ((update.has_failed or update.skipped) and update.count >= self._usual_passes):
                self._end(None)
        if self._update.has_ended:
            self._update = _Update()
            self.responder.begin_update()

    def after_backward(self, root: Root, one: Pass) -> None:
        update, ranks = self._update, next(filter(None, (call.ranks for call in root.calls)), None)
        for earlier in update.passes:
            earlier.is_current = False
        update.passes, update.count = [*update.passes[-1:], one], update.count + 1
        if ranks and ranks.is_sharded:
            self._judge_together(root, one, ranks)
        else:
            self.monitor.after_backward(one, partial(self._judge, update, root, one, self.step))
            self.monitor.readings.read(leaving=0 if self._waits else math.inf)
        self.responder.after_backward(root, one.weights, ranks)
        if not self.steps:  # the script updates its weights by hand
            self._end(None)

    def _judge_together(self, root: Root, one: Pass, ranks: Any) -> None:
        """No rank has a sharded model's whole weights, so all must know at once that one needs them."""
        endings: list[Ending] = []
        self.monitor.after_backward(one, endings.append)
        self.monitor.readings.read(leaving=0)
        has_failed = endings[0] not in (Ending.HEALTHY, Ending.SKIP) and not self._is_wrecked
        try:
            if ranks.anywhere(has_failed):
                self.triage.whole_weights = whole_weights(
                    (each for call in root.calls for each in call.modules), keep=has_failed
                )
            self._judge(self._update, root, one, self.step, endings[0])
        finally:
            self.triage.whole_weights = {}

    def _judge(self, update: _Update, root: Root, one: Pass, step: int, ending: Ending) -> None:
        self._last_skip = root if ending in (Ending.SKIP, Ending.DOUBTFUL_SKIP) else None
        if ending in (Ending.SKIP, Ending.DOUBTFUL_SKIP):
            update.skipped = root, one
        if ending in (Ending.HEALTHY, Ending.SKIP) or self._is_wrecked:
            return
        if ending is Ending.UNDERFLOW:
            if one.is_current and "lost_update" not in self.monitor.run.told:
                self.monitor.run.told.add("lost_update")
                self._inquire(step, "underflow", partial(self.triage.of_underflow, root), [])
            return
        update.has_failed |= ending is not Ending.DOUBTFUL_SKIP
        if any(call.is_examined for call in root.calls) and not self.triage.whole_weights:
            self.responder.failed_again(root)
            return
        spoilt = _SPOILT[ending]
        find: Callable[[], Case | None] = partial(self.triage.of_pass, root, spoilt)
        if update.has_ended and not all(map(is_finite, one.weights)):
            find = partial(self.triage.too_late, root, spoilt)
        elif ending is Ending.DOUBTFUL_SKIP:
            find = partial(self._of_doubtful_skip, root)
        update.has_failed |= self._inquire(step, spoilt, find, root.calls)

    def _of_doubtful_skip(self, root: Root) -> Case | None:
        self._last_skip = None
        if (case := self.triage.of_doubtful_skip(root)) is None:
            self.monitor.skips.proved_normal()
        return case

    def _inquire(self, step: int, kind: str, find: Callable[[], Case | None], calls: list[Node]) -> bool:
        """Returns whether it was a fault."""
        self._failures[kind] += 1
        count, triage = self._failures[kind], self.triage
        if self._is_wrecked or not (self.responder.could_mend or count <= _ALWAYS_TRACED or _is_power_of_two(count)):
            return True
        triage.step, triage.precision, triage.is_for_mending = step, self.monitor.precision, self.responder.could_mend
        if case := find():
            for call in calls:
                call.is_examined = True
            self.responder.add(step, case, [*calls, *self.triage.earlier_calls.values()] if case.attribute else calls)
        return case is not None

    def saw(self, output: Output) -> None:
        """A loss that the script has read, or a model's output without gradients, is not finite."""
        nodes, is_training = output.node.ancestry(), output.node.is_learned
        calls = [node for node in nodes if node.modules]
        is_sharded = any(call.ranks and call.ranks.is_sharded for call in calls)  # its backward pass will show it
        if output.node.update != self.tape.update or is_sharded or depends_on_scale(nodes):
            return
        if not any(call.is_examined for call in calls) and not (
            is_training and self._update.has_failed and not self._update.has_ended and not self.responder.could_mend
        ):
            spoilt = "loss" if is_training else "output"
            self._inquire(self.step, spoilt, partial(self.triage.of_call, *output, spoilt), calls)
            if not is_training:
                self.responder.settle()

    def raised(self, error: BaseException, node: Node, place: int | None = None, root: Root | None = None) -> bool:
        """Returns whether the model has been mended, so that the call can be made again.

        Only the error's words are kept: its traceback would hold every tensor of a step that ran out of memory.
        """
        self._raised = id(error), partial(self.triage.of_exception, node, place, first_line(error), root)
        if any(each.is_examined for each in node.ancestry()):
            self._raised = None
        elif DEVICE_ASSERTION not in str(error) and shows_a_failure(error):
            self.ended_by(error)
            return bool(self.responder.troubles) and self.responder.settle() and not root and bool(node.modules)
        return False

    def ended_by(self, error: BaseException | None) -> bool:
        """Returns whether it came from a call that the watch had seen to raise it."""
        chain: list[int] = []
        while error and len(chain) < 16:
            chain, error = [*chain, id(error)], error.__cause__ or error.__context__
        if is_known := self._raised is not None and self._raised[0] in chain:
            (_, find), self._raised = self._raised, None
            self._inquire(self.step, "raised", find, [])
        return is_known

    def clipped(self, clipping: Clipping) -> None:
        update, step = self._update, self.step
        update.clipping = clipping
        for detector in self.monitor.detectors:
            detector.clipped(clipping)

        def judge(norm: list[float]) -> None:
            is_all_finite = update.passes and not (
                update.has_failed or any(one.bad or one.left for one in update.passes)
            )
            if norm[0] == math.inf and is_all_finite and not self._is_wrecked:
                case = Case("clip", optimizer_step.of_zeroing_clip(clipping.norm.dtype, clipping.location))
                self._inquire(step, "clip", lambda: case, [])

        if type(clipping.norm) is Tensor:  # a sharded one would have to ask the other ranks
            self.monitor.readings.send(judge, clipping.norm.reshape(1))

    def before_step(self, optimizer: Any, *, is_guarded: bool) -> None:
        """A guarded step is skipped if a gradient is not finite."""
        update = self._update
        self.monitor.readings.read()
        self.monitor.run.step = self.steps.get(optimizer, self.step - 1) + 1
        weights = weights_of(optimizer)
        if self.step == 1:
            self.monitor.measure_weights(weights, lambda bad: self._known_bad.update(map(id, bad)))
        if update.count and not update.has_ended:
            self._with_own_loss[optimizer] = None
            self.monitor.run.history.is_adversarial = len(self._with_own_loss) > 1
        if not (is_guarded or update.has_failed or self.responder.is_dropping or self._is_wrecked):
            self._check_unguarded(update, [weight.grad for weight in weights if weight.grad is not None])
        self.responder.before_step()

    def _check_unguarded(self, update: _Update, gradients: list[Tensor]) -> None:
        if update.skipped and (bad := [each for each in gradients if not is_finite(each)]):
            root, update.has_failed = update.skipped[0], True
            self._inquire(self.step, "step", partial(self.triage.of_unskipped, root, bad, update.clipping), root.calls)
            return
        made = next(filter(None, (self.tape.provenance.at_fault(each) for each in gradients if each.is_cpu)), None)
        if made and not made.is_uninitialised and not all(map(is_finite, gradients)):
            self._of_changed_gradients(self.step, made)
            update.has_failed = True

    def _of_changed_gradients(self, step: int, made: Any) -> None:
        why = "The backward pass gives finite gradients, but by the step they are not."
        diagnosis = inquiry.with_maker(Diagnosis(False, self.monitor.precision, why, "clip", spoilt="gradients"), made)
        self._inquire(step, "clip", lambda: Case("clip", diagnosis, is_of_this_batch=True), [])

    def after_step(self, optimizer: Any, location: str | None) -> None:
        update, step = self._update, self.step
        for one in update.passes:
            one.is_current = one.is_current and update.skipped is not None and update.skipped[1] is one

        def judge(bad: list[Tensor]) -> None:
            bad = [weight for weight in bad if id(weight) not in self._known_bad]
            was_finite = not (update.has_failed or update.skipped or any(one.left for one in update.passes))
            if bad and was_finite and not self._is_wrecked:
                self._of_step(optimizer, bad[0], step, location)
            self._is_wrecked = bool(bad) or (self._is_wrecked and not all(map(is_finite, self._trained())))

        self.responder.after_step()
        self.monitor.after_step(Step(optimizer, step, location), judge)
        self._end(optimizer)

    def _of_step(self, optimizer: Any, weight: Tensor, step: int, location: str | None) -> None:
        if (
            weight.grad is not None
            and (made := self.tape.provenance.at_fault(weight.grad))
            and not is_finite(weight.grad)
        ):
            self._of_changed_gradients(step, made)
            return
        if made := self.tape.provenance.at_fault(weight):
            diagnosis = Diagnosis(False, self.monitor.precision, "A weight is not finite.", "state", spoilt="weights")
            case = Case("state", inquiry.with_maker(diagnosis, made))
        else:
            models = Models([], [weight])
            name = next((name for name, each in models.whole.named_parameters() if each is weight), "a weight")
            with unnoticed():
                case = Case("optimizer", optimizer_step.of_step(optimizer, weight, models.split(name)[1], location))
        self._inquire(step, "step", lambda: case, [])
        self.responder.settle()

    def before_zeroing(self, optimizer: Any, location: str | None) -> None:
        """A script that finds its gradients non-finite may skip the step, and only clear them."""
        update = self._update
        self.monitor.readings.read()
        for detector in self.monitor.detectors:
            detector.cleared(location)
        if update.count and not update.has_ended and (update.has_failed or update.skipped or len(self.steps) <= 1):
            self._end(optimizer)

    def _end(self, optimizer: Any) -> None:
        update = self._update
        for each in [optimizer] if optimizer is not None and optimizer in self.steps else list(self.steps)[:1]:
            self.steps[each] += 1
        if optimizer is not None and update.count and not (update.has_failed or update.skipped):
            self._usual_passes = update.count
        first = next(iter(self._with_own_loss), optimizer)
        rate = optimizer.param_groups[0].get("lr", math.nan) if optimizer is not None else math.nan
        following = min(filter(None, self.steps.values()), default=self.step)
        update.has_ended, update.clipping = True, None
        self.monitor.end_update(following + 1, rate, is_recorded=optimizer is None or optimizer is first)
        if self._calls:
            self.triage.earlier_calls, self._calls = self._calls, {}
        self.tape.next_update()
        self.responder.end_update()
        if following % _DRAWN_EVERY == 0:
            self.responder.draw()

    def finish(self) -> None:
        self.responder.begin_ending()
        self.monitor.readings.read(leaving=0)
        if (root := self._last_skip) and self.monitor.skips.in_a_row >= min(3, self._passes):
            self._inquire(max(1, self.step - 1), "gradients", partial(self._of_doubtful_skip, root), [])
        self._last_skip = None
        if self._passes or self.responder.troubles:
            self.responder.finish()

    def _warn(self, notice: Notice) -> None:
        if not self._is_wrecked:
            calls = [*self._calls.values(), *self.triage.earlier_calls.values()]
            self.responder.warn(notice, lambda: self.triage.models(calls))

    def _trained(self) -> list[Tensor]:
        return [weight for optimizer in self.steps for weight in weights_of(optimizer)]
