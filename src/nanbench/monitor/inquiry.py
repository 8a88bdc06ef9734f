"""From a step that has failed again to a case: its diagnosis in the script's own terms, and what would mend it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from nanbench.diagnosis.batches import batch_size
from nanbench.diagnosis.diagnose import investigate
from nanbench.diagnosis.reruns import Ending, Rerun
from nanbench.diagnosis.sites import call_as_if_from
from nanbench.diagnosis.snapshot import plain_tensors
from nanbench.diagnosis.state import is_finite, named_state
from nanbench.diagnosis.tracing import Origin, Tracer
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Kind, Stage
from nanbench.monitor.incidents import Incident
from nanbench.monitor.models import Models
from nanbench.monitor.provenance import Made, Provenance
from nanbench.monitor.replaying import Replay
from nanbench.monitor.samples import Name, id_lists, names_of
from nanbench.monitor.tape import Constant
from nanbench.precision.nested import map_tensors, tensors_in
from nanbench.remedies.kinds import DropBias, InFp32, LeaveOutSamples, LowerLossScale
from nanbench.remedies.remedy import Remedy

INSIDE_AUTOCAST = "backward() is called inside autocast, which casts its products to half too. Move it out."


@dataclass(frozen=True)
class Case:
    """Its names are those in `models.whole`."""

    stage: Stage
    diagnosis: Diagnosis
    models: Models | None = None
    kind: Kind = "nonfinite"
    samples: tuple[Name, ...] = ()
    proven: Remedy | None = None  # shown to work as it would be applied
    needs_backward_outside: bool = False  # of autocast, for that remedy to work
    is_of_this_batch: bool = False  # so the run could go on without this update
    follows: bool = False  # it was handed down from before this update
    attribute: str | None = None  # the plain tensor that handed it down
    incident: Incident | None = None


def _origin_of(call: Callable[[], Any], location: str | None) -> Origin | None:
    with suppress(Exception):
        with Tracer() as tracer:
            result = call_as_if_from(location, call)
        origin = tracer.first_origin(tensors_in(result))
        return origin if origin and origin.site.phase == "forward" else None
    return None


def with_maker(diagnosis: Diagnosis, made: Made) -> Diagnosis:
    """For a value that the script made outside any model."""
    if origin := made.again and _origin_of(made.again, made.location):
        return _with_origin(diagnosis, origin)
    why, advice = f"It was first seen in the result of {made.name}, on this line.", None
    if made.is_uninitialised:
        diagnosis = replace(diagnosis, remedies=[], cures=[])  # there is nothing to restore
        why, advice = f"It was made by torch.{made.name}, and nothing has written to it since.", "Initialise it."
    explanation = f"{diagnosis.explanation} {why}".strip()
    return replace(diagnosis, op=made.name, location=made.location, explanation=explanation, advice=advice)


def _with_origin(diagnosis: Diagnosis, origin: Origin) -> Diagnosis:
    explanation, advice = origin.mechanism.sentence, origin.mechanism.cure
    if diagnosis.explanation:
        explanation = f"{diagnosis.explanation} It was made on this line: {explanation}"
        advice = f"Look at the data that this line reads. {advice or ''}".strip()
    return replace(diagnosis, op=origin.site.op, location=origin.site.location, explanation=explanation, advice=advice)


def _of_input(diagnosis: Diagnosis, name: str, constant: Constant, replay: Replay) -> Diagnosis:
    values = constant.value if constant.value.dim() else ()
    rows = diagnosis.samples or [row for row, some in enumerate(values) if not is_finite(some)]
    user = next(node for node in replay.nodes if any(source is constant for source in node.sources))
    explanation = diagnosis.explanation.replace(f"batch[{name!r}]", name)
    diagnosis = replace(diagnosis, explanation=explanation, location=user.location, samples=rows)
    if made := constant.made and constant.made.first_at_fault():
        is_of_the_step = made.is_mid_step and not made.is_uninitialised
        return with_maker(replace(diagnosis, phase="forward", explanation="") if is_of_the_step else diagnosis, made)
    if drawn := constant.drawn:  # a worker may have made it, so fetch it again here
        origins = (_origin_of(lambda index=index: drawn.dataset[index], None) for index in drawn.indices)  # type: ignore[misc]
        return _with_origin(diagnosis, origin) if (origin := next(filter(None, origins), None)) else diagnosis
    return diagnosis


def _sample_names(replay: Replay, rows: list[int]) -> list[Name]:
    constants = replay.constants.values()
    ids = [ids for node in replay.nodes for ids in id_lists(node.template)]
    size = batch_size([constant.value for constant in constants])
    inputs = [(constant.value, constant.drawn) for constant in constants if constant.drawn]
    return names_of([row for row in rows if row < size], size, ids, inputs)


def _proven(rerun: Rerun, diagnosis: Diagnosis, replay: Replay, may_change_weights: bool) -> Remedy | None:
    """A precision was tried on the whole step. Applied, it covers only `forward`, so each is tried again as applied."""
    is_lightning = any(hasattr(module, "training_step") for module in replay.modules)  # whose `forward` is not called
    modules = [
        part for each in replay.modules for part in (each.children() if hasattr(each, "training_step") else [each])
    ]
    called = tuple(name for name in map(replay.models.name_of, modules) if name is not None)
    whole = [InFp32(called)] if called and diagnosis.fails_in_fp32 is False else []
    for cure in (cure for cure in (*diagnosis.cures, *whole) if cure.changes_model):
        lasts = may_change_weights if isinstance(cure, DropBias) else isinstance(cure, InFp32) or not is_lightning
        if lasts and replace(rerun, remedy=cure, loss_scale=min(1, rerun.loss_scale)).trial().passed:
            return cure
    return None


def _incident(replay: Replay, rerun: Rerun, model: nn.Module) -> Incident:
    """Its batch is what the model was given, or else each tensor that the step took from outside, in order."""
    values, first = list(rerun.batch.values()), next((node for node in replay.nodes if node.modules), replay.nodes[0])
    batch: Any = tuple(values)
    if (
        not first.expired
        and len(first.sources) == len(values)
        and all(isinstance(each, Constant) for each in first.sources)
    ):
        given = iter(values)
        args, kwargs = map_tensors(lambda _: next(given), first.template)
        args = tuple(each for each in args if not isinstance(each, nn.Module))
        batch = batch if args and kwargs else args or kwargs
    batch = batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch
    is_stock = (
        rerun.precision != "fp32" and not first.regions.emulated and all(each.is_cpu for each in model.parameters())
    )
    return Incident.of(model, batch, first.randomness, rerun.precision, rerun.loss_scale, is_stock)


def case_of(
    replay: Replay, rerun: Rerun, ending: Ending, provenance: Provenance, *, mend: bool, may_change_weights: bool
) -> Case:
    """Inside `replay.opened`."""
    outside = replace(rerun, around_backward=nullcontext)
    is_autocasts_fault = replay.is_inside_autocast and outside.trial().passed
    judged = rerun if is_autocasts_fault else outside
    diagnosis, follows, attribute = investigate(judged, ending), False, None
    given = ending.origin.given if ending.origin else None
    if replay.is_inside_autocast and rerun.precision != "fp32":
        diagnosis = replace(diagnosis, advice=f"{INSIDE_AUTOCAST} {diagnosis.advice or ''}".strip())
    if diagnosis.phase == "input":
        name = next(name for name in replay.constants if given == f"batch[{name!r}]")
        diagnosis, follows = _of_input(diagnosis, name, replay.constants[name], replay), replay.constants[name].carried
    elif diagnosis.phase == "state":
        plain = plain_tensors(rerun.model)
        tensor: Tensor | None = (named_state(rerun.model) | plain).get(given or "")
        made = None if tensor is None else provenance.at_fault(tensor)
        located = replace(diagnosis, location=diagnosis.location or replay.nodes[0].location)
        diagnosis = with_maker(diagnosis, made) if made else located
        follows, attribute = not (made and made.is_uninitialised), given if given in plain and not made else None
    proven = _proven(judged, diagnosis, replay, may_change_weights) if mend else None
    needs_outside = (
        mend and replay.is_inside_autocast and rerun.precision != "fp32" and bool(proven or is_autocasts_fault)
    )
    is_of_this_batch = diagnosis.phase == "input" or any(
        isinstance(cure, LeaveOutSamples | LowerLossScale) for cure in diagnosis.cures
    )
    return Case(
        _stage(diagnosis, replay),
        diagnosis,
        replay.models,
        samples=tuple(_sample_names(replay, diagnosis.samples)),
        proven=None if is_autocasts_fault else proven,
        needs_backward_outside=needs_outside,
        is_of_this_batch=is_of_this_batch and not ending.error,  # an exception leaves no update to drop
        follows=follows,
        attribute=attribute,
        incident=_incident(replay, rerun, replay.models.owner(diagnosis.module or "")),
    )


def _stage(diagnosis: Diagnosis, replay: Replay) -> Stage:
    if diagnosis.phase == "input":
        return "input"
    if diagnosis.phase == "state" or diagnosis.spoilt == "buffers":
        return "state"
    if diagnosis.phase == "backward" or diagnosis.spoilt == "gradients":
        return "backward"
    return "evaluation" if replay.is_evaluation else "forward"
