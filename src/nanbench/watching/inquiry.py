"""From a failure that the watch has seen to a finding: replay it, trace it, and say it in the script's own terms."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from nanbench.diagnosis.batches import batch_size
from nanbench.diagnosis.diagnose import investigate
from nanbench.diagnosis.findings import Diagnosis, not_repeated
from nanbench.diagnosis.reruns import Ending, Rerun
from nanbench.diagnosis.sites import call_as_if_from
from nanbench.diagnosis.state import is_finite, named_state
from nanbench.diagnosis.tracing import Origin, Tracer
from nanbench.precision.nested import tensors_in
from nanbench.remedies.kinds import InFp32, LeaveOutSamples
from nanbench.remedies.remedy import Remedy
from nanbench.watching.findings import Stage
from nanbench.watching.provenance import Birth, Provenance, id_lists
from nanbench.watching.replaying import Replay
from nanbench.watching.tape import Constant


@dataclass(frozen=True)
class Case:
    """A diagnosis, with what mending it needs."""

    stage: Stage
    diagnosis: Diagnosis
    replay: Replay | None = None
    samples: tuple[int | str, ...] = ()
    proven: Remedy | None = None  # shown to work as it would be applied
    follows: bool = False  # it was handed down from before this update
    droppable: bool = True  # whether the run could go on without this update


def traced(rerun: Rerun) -> Ending | None:
    """None unless it fails again."""
    with suppress(Exception):
        if (ending := rerun.run(traced=True)).spoilt:
            return ending
    return None


def _origin_of(call: Callable[[], Any], location: str | None) -> Origin | None:
    with suppress(Exception):
        with Tracer() as tracer:
            result = call_as_if_from(location, call)
        origin = tracer.first_origin(tensors_in(result))
        return origin if origin and origin.site.phase == "forward" else None
    return None


def with_birth(diagnosis: Diagnosis, birth: Birth) -> Diagnosis:
    """For a value that the script made outside any model."""
    if birth.is_uninitialised:
        diagnosis = replace(diagnosis, remedies=[], cures=[])  # there is nothing to restore
        why, advice = f"It was made by torch.{birth.name}, and nothing has written to it since.", "Initialise it."
        return replace(
            diagnosis,
            op=birth.name,
            location=birth.location,
            explanation=f"{diagnosis.explanation} {why}",
            advice=advice,
        )
    if origin := birth.again and _origin_of(birth.again, birth.location):
        return _with_origin(diagnosis, origin)
    explanation = f"{diagnosis.explanation} It was first seen in the result of {birth.name}, on this line."
    return replace(diagnosis, op=birth.name, location=birth.location, explanation=explanation, advice=None)


def _with_origin(diagnosis: Diagnosis, origin: Origin) -> Diagnosis:
    explanation = f"{diagnosis.explanation} It was made on this line: {origin.mechanism.sentence}"
    advice = " ".join(filter(None, ("Look at the data that this line reads.", origin.mechanism.cure)))
    return replace(diagnosis, op=origin.site.op, location=origin.site.location, explanation=explanation, advice=advice)


def _of_input(diagnosis: Diagnosis, constant: Constant, replay: Replay) -> Diagnosis:
    rows = diagnosis.samples or [
        row for row, values in enumerate(constant.value if constant.value.dim() else ()) if not is_finite(values)
    ]
    named = re.sub(r"^batch\['(.*?)'\]", lambda found: found[1].replace("t", "T", 1), diagnosis.explanation)
    user = next(node for node in replay.nodes if any(source is constant for source in node.sources))
    diagnosis = replace(diagnosis, explanation=named, location=user.location, samples=rows)
    if constant.birth:
        return with_birth(diagnosis, constant.birth)
    if (drawn := constant.drawn) and rows and rows[0] < len(drawn.indices):  # a worker made it, so fetch it again here
        origin = _origin_of(lambda: drawn.dataset[drawn.indices[rows[0]]], None)
        return _with_origin(diagnosis, origin) if origin else diagnosis
    return diagnosis


def _sample_names(replay: Replay, rows: list[int]) -> tuple[int | str, ...]:
    size = batch_size([constant.value for constant in replay.constants.values()])
    drawn = [constant.drawn for constant in replay.constants.values() if constant.drawn]
    lists: list[Any] = [
        *(ids for node in replay.nodes for ids in id_lists(node.template)),
        *(batch.ids for batch in drawn),
    ]
    names = next((names for names in (*lists, *(batch.indices for batch in drawn)) if len(names) == size), range(size))
    return tuple(name if isinstance(name := names[row], int | str) else str(name) for row in rows if row < size)


def _proven(rerun: Rerun, diagnosis: Diagnosis, replay: Replay) -> Remedy | None:
    """A precision was tried on the whole step. Applied, it covers only `forward`, so each is tried again as applied."""
    names = {id(module): name for name, module in replay.model.named_modules()}
    called = tuple(names[id(module)] for module in replay.modules if id(module) in names)
    whole = [InFp32(called)] if called and diagnosis.fails_in_fp32 is False else []
    choices = (cure for cure in (*diagnosis.cures, *whole) if cure.changes_model)
    return next(
        (cure for cure in choices if replace(rerun, remedy=cure, loss_scale=min(1, rerun.loss_scale)).holds()), None
    )


def case_of(replay: Replay, rerun: Rerun, ending: Ending, provenance: Provenance, *, mend: bool) -> Case:
    """Inside `replay.opened`."""
    diagnosis, follows = investigate(rerun, ending), False
    if diagnosis.phase == "input":
        constant = next(
            value for name, value in replay.constants.items() if diagnosis.explanation.startswith(f"batch[{name!r}]")
        )
        diagnosis, follows = _of_input(diagnosis, constant, replay), constant.carried
    elif diagnosis.phase == "state":
        tensor: Tensor | None = named_state(replay.model).get(diagnosis.explanation.partition(" ")[0])
        birth = None if tensor is None else provenance.birth(tensor)
        diagnosis = (
            with_birth(diagnosis, birth)
            if birth
            else replace(diagnosis, location=diagnosis.location or replay.nodes[0].location)
        )
        follows = not (birth and birth.is_uninitialised)
    proven, names = _proven(rerun, diagnosis, replay) if mend else None, _sample_names(replay, diagnosis.samples)
    sentences = [cure.naming(names) if isinstance(cure, LeaveOutSamples) else str(cure) for cure in diagnosis.cures]
    return Case(_stage(diagnosis, replay), replace(diagnosis, remedies=sentences), replay, names, proven, follows)


def _stage(diagnosis: Diagnosis, replay: Replay) -> Stage:
    if diagnosis.phase == "input":
        return "input"
    if diagnosis.phase == "state" or diagnosis.spoilt == "buffers":
        return "state"
    if diagnosis.phase == "backward" or diagnosis.spoilt == "gradients":
        return "backward"
    return "evaluation" if is_evaluation(replay) else "forward"


def is_evaluation(replay: Replay) -> bool:
    calls = [
        node
        for node in replay.nodes
        if isinstance(node.callee, nn.Module) and next(node.callee.parameters(), None) is not None
    ]
    return bool(calls) and not any(node.regions.gradients for node in calls) and not calls[-1].training


def case_without_repeat(replays: list[Replay], precision: str, spoilt: str, others: list[str]) -> Case:
    reasons = [f"It could not be run to its end ({replay.refusal})." for replay in replays if replay.refusal][:1]
    if any(constant.untraced for replay in replays for constant in replay.constants.values()):
        reasons.append(
            "A part of it ran where the watch cannot follow, as in TorchScript, an extension or another thread."
        )
    stage: Stage = {"gradients": "backward", "buffers": "state"}.get(spoilt, "forward")  # type: ignore[assignment]
    stage = "evaluation" if replays and is_evaluation(replays[0]) else stage
    diagnosis = not_repeated(precision, spoilt, [*reasons, *others])
    return Case(
        stage, replace(diagnosis, location=replays[0].node.location if replays else None), next(iter(replays), None)
    )
