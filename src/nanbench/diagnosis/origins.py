"""Tracing a non-finite value that the script made outside any model, as in a data set."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nanbench.capture.provenance import TensorOrigin
from nanbench.diagnosis.tracer import Origin, Tracer
from nanbench.findings.diagnosis import Diagnosis
from nanbench.torch_compat.nested import tensors_in
from nanbench.tracing.sites import call_as_if_from


def origin_of(call: Callable[[], Any], location: str | None) -> Origin | None:
    with suppress(Exception):
        with Tracer() as tracer:
            result = call_as_if_from(location, call)
        origin = tracer.first_origin(tensors_in(result))
        if origin and origin.site.phase == "forward":
            return origin
        return None
    return None


def with_maker(diagnosis: Diagnosis, made: TensorOrigin) -> Diagnosis:
    """Names the line of a value that the script made outside any model."""
    origin = made.again and origin_of(made.again, made.location)
    if origin:
        return with_origin(diagnosis, origin)
    why = f"It was first seen in the result of {made.name}, on this line."
    advice = None
    if made.is_uninitialised:
        diagnosis = replace(diagnosis, remedies=[], cures=[])  # there is nothing to restore
        why = f"It was made by torch.{made.name}, and nothing has written to it since."
        advice = "Initialise it."
    explanation = f"{diagnosis.explanation} {why}".strip()
    return replace(diagnosis, op=made.name, location=made.location, explanation=explanation, advice=advice)


def with_origin(diagnosis: Diagnosis, origin: Origin) -> Diagnosis:
    explanation = origin.mechanism.sentence
    advice = origin.mechanism.advice
    if diagnosis.explanation:
        explanation = f"{diagnosis.explanation} It was made on this line: {explanation}"
        advice = f"Look at the data that this line reads. {advice or ''}".strip()
    return replace(diagnosis, op=origin.site.op, location=origin.site.location, explanation=explanation, advice=advice)
