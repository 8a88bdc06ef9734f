"""From a step that has failed again to its diagnosis in the script's own terms, and what would mend it."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from nanbench.capture.provenance import Provenance
from nanbench.capture.samples import Name, id_lists, names_of
from nanbench.capture.tape import Constant
from nanbench.diagnosis.batches import batch_size
from nanbench.diagnosis.diagnose import investigate
from nanbench.diagnosis.diagnosed import DiagnosedFailure
from nanbench.diagnosis.incidents import Incident
from nanbench.diagnosis.origins import origin_of, with_maker, with_origin
from nanbench.diagnosis.replaying import Replay
from nanbench.diagnosis.reruns import Ending, Rerun
from nanbench.findings.diagnosis import Diagnosis
from nanbench.findings.finding import Stage
from nanbench.remedies.kinds import DropBias, InFp32, LowerLossScale
from nanbench.remedies.plans import Plan
from nanbench.remedies.remedy import Remedy
from nanbench.torch_compat.nested import map_tensors
from nanbench.tracing.snapshot import plain_tensors
from nanbench.tracing.state import is_finite, named_state

INSIDE_AUTOCAST = "backward() is called inside autocast, which casts its products to half too. Move it out."
_FROM_HALF = (
    "One of its inputs was computed in half precision before the step, and the replay in fp32 could not redo that."
)


def _of_input(diagnosis: Diagnosis, name: str, constant: Constant, replay: Replay) -> Diagnosis:
    values = constant.value if constant.value.dim() else ()
    rows = diagnosis.samples or [row for row, some in enumerate(values) if not is_finite(some)]
    user = next(node for node in replay.nodes if any(source is constant for source in node.sources))
    explanation = diagnosis.explanation.replace(f"batch[{name!r}]", name)
    diagnosis = replace(diagnosis, explanation=explanation, location=user.location, samples=rows)
    made = constant.made and constant.made.first_at_fault()
    if made:
        is_of_the_step = made.is_mid_step and not made.is_uninitialised
        return with_maker(replace(diagnosis, phase="forward", explanation="") if is_of_the_step else diagnosis, made)
    drawn = constant.drawn
    if drawn:  # a worker may have made it, so fetch it again here
        origins = (origin_of(lambda index=index: drawn.dataset[index], None) for index in drawn.indices)  # type: ignore[misc]
        origin = next(filter(None, origins), None)
        return with_origin(diagnosis, origin) if origin else diagnosis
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
    modules: list[nn.Module] = []
    for module in replay.modules:
        modules += module.children() if hasattr(module, "training_step") else [module]
    called = tuple(name for name in map(replay.models.name_of, modules) if name is not None)
    whole = [InFp32(called)] if called and diagnosis.fails_in_fp32 is False else []
    for remedy in (remedy for remedy in (*diagnosis.cures, *whole) if remedy.changes_model):
        lasts = may_change_weights if isinstance(remedy, DropBias) else isinstance(remedy, InFp32) or not is_lightning
        if (
            lasts
            and replace(rerun, remedy=remedy, keep_dtypes=True, loss_scale=min(1, rerun.loss_scale)).trial().passed
        ):
            return remedy
    return None


def incident_of(replay: Replay, model: nn.Module, precision: str, loss_scale: float) -> Incident:
    """Its batch is what the model was given, and then each other tensor that the step took from outside."""
    first = next((node for node in replay.nodes if node.is_model_call), replay.nodes[0])
    given = replay.tensors_given_to(first)
    used = {source for node in first.ancestry() for source in node.sources}
    others = [constant.value for constant in replay.constants.values() if constant not in used]
    batch: Any = (*given, *others)
    if not (others or first.expired):
        tensors = iter(given)
        args, kwargs = map_tensors(lambda _: next(tensors), first.template)
        args = tuple(each for each in args if not isinstance(each, nn.Module))
        if not (args and kwargs):
            batch = args or kwargs
    if isinstance(batch, tuple) and len(batch) == 1:
        batch = batch[0]
    is_stock = precision != "fp32" and not first.autocast.emulated and all(each.is_cpu for each in model.parameters())
    return Incident.of(model, batch, first.randomness, precision, loss_scale, is_stock)


def inquire(
    replay: Replay, rerun: Rerun, ending: Ending, provenance: Provenance, *, mend: bool, may_change_weights: bool
) -> DiagnosedFailure:
    """Call it inside `replay.opened`, with the ending of a traced run that failed."""
    outside = replace(rerun, around_backward=nullcontext)
    is_autocasts_fault = replay.is_inside_autocast and outside.trial().passed
    judged = rerun if is_autocasts_fault else outside
    diagnosis = investigate(judged, ending)
    if replay.is_inside_autocast and rerun.precision != "fp32":
        diagnosis = replace(diagnosis, advice=f"{INSIDE_AUTOCAST} {diagnosis.advice or ''}".strip())
    if diagnosis.fails_in_fp32 and any(constant.is_from_half for constant in replay.constants.values()):
        diagnosis = replace(diagnosis, fails_in_fp32=None, explanation=f"{diagnosis.explanation} {_FROM_HALF}")
    given = (ending.origin and ending.origin.given) or ""
    found = DiagnosedFailure(_stage(diagnosis, replay), diagnosis, replay.models)
    if diagnosis.phase == "input":
        name = next(name for name in replay.constants if given == f"batch[{name!r}]")
        constant = replay.constants[name]
        diagnosis = _of_input(diagnosis, name, constant, replay)
        found = replace(found, stage=_stage(diagnosis, replay), diagnosis=diagnosis, follows=constant.carried)
    elif diagnosis.phase == "state":
        found = _of_state(found, given, replay, provenance)
    return replace(
        found,
        samples=tuple(_sample_names(replay, found.diagnosis.samples)),
        plan=_plan(judged, found.diagnosis, replay, is_autocasts_fault, may_change_weights) if mend else None,
        incident=incident_of(replay, replay.models.owner(diagnosis.module or ""), rerun.precision, rerun.loss_scale),
    )


def _of_state(found: DiagnosedFailure, name: str, replay: Replay, provenance: Provenance) -> DiagnosedFailure:
    plain = plain_tensors(replay.models.whole)
    tensor = (named_state(replay.models.whole) | plain).get(name)
    origin = None if tensor is None else provenance.first_at_fault([tensor])
    if origin:
        return replace(found, diagnosis=with_maker(found.diagnosis, origin), follows=not origin.is_uninitialised)
    diagnosis = replace(found.diagnosis, location=found.diagnosis.location or replay.nodes[0].location)
    return replace(found, diagnosis=diagnosis, follows=True, attribute=name if name in plain else None)


def _plan(
    rerun: Rerun, diagnosis: Diagnosis, replay: Replay, is_autocasts_fault: bool, may_change_weights: bool
) -> Plan | None:
    is_half_backward = replay.is_inside_autocast and rerun.precision != "fp32"
    if is_autocasts_fault and is_half_backward:
        return Plan(backward_outside=True)
    remedy = _proven(rerun, diagnosis, replay, may_change_weights)
    if remedy:
        return Plan(remedy, backward_outside=is_half_backward)
    is_rare = bool(diagnosis.samples) or any(isinstance(remedy, LowerLossScale) for remedy in diagnosis.cures)
    # An exception leaves no update to drop.
    if (is_rare or diagnosis.phase == "input") and diagnosis.spoilt != "exception":
        return Plan()
    return None


def _stage(diagnosis: Diagnosis, replay: Replay) -> Stage:
    if diagnosis.phase == "input":
        return "input"
    if diagnosis.phase == "state" or diagnosis.spoilt == "buffers":
        return "state"
    if diagnosis.phase == "backward" or diagnosis.spoilt == "gradients":
        return "backward"
    return "evaluation" if replay.is_evaluation else "forward"
