"""Whether a step's gradients follow its loss scale, and which custom backward drops it."""

import ast
import inspect
import math
import textwrap
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from nanbench.diagnosis.gradients import gradient_of
from nanbench.diagnosis.reruns import Rerun
from nanbench.findings.diagnosis import Diagnosis
from nanbench.torch_compat import private
from nanbench.tracing.graphs import graph_nodes

_FACTOR = 16
_FOLLOWS = 4  # a norm that grows by less has not followed the factor


class _Passage(NamedTuple):
    """This is the size of a gradient as it enters a custom backward, and as it leaves."""

    function: type
    incoming: float
    outgoing: float


def ignored_scale(rerun: Rerun, scale: float) -> Diagnosis | None:
    """It compares two scales in fp32, where no gradient underflows."""
    low, low_passages = _with_scale(rerun, 1)
    high, high_passages = _with_scale(rerun, _FACTOR)
    if not 0 < high < _FOLLOWS * low:
        return None
    culprits = (
        one.function
        for one, other in zip(low_passages, high_passages, strict=False)
        if other.incoming > _FOLLOWS * one.incoming and 0 < other.outgoing < _FOLLOWS * one.outgoing
    )
    culprit = next(culprits, None)
    why = f"The gradients do not follow the loss scale, so unscaling makes them {scale:,.0f} times too small."
    advice = "Find the hook or the custom backward that ignores its incoming gradient."
    if culprit:
        advice = f"Multiply what {culprit.__name__}.backward returns by its incoming gradient."
    return Diagnosis(
        ok=False,
        precision=rerun.precision,
        explanation=why,
        op=f"{culprit.__name__}.backward" if culprit else None,
        location=_return_line(culprit) if culprit else None,
        fails_in_fp32=True,
        advice=advice,
    )


def _with_scale(rerun: Rerun, scale: float) -> tuple[float, list[_Passage]]:
    passages: list[_Passage] = []

    def loss_fn(model: Any, batch: Any) -> Tensor:
        loss = rerun.loss_fn(model, batch)
        for node in graph_nodes(loss):
            function = private.custom_function_of(node)
            if function:
                node.register_hook(
                    lambda outgoing, incoming, own=function: passages.append(
                        _Passage(own, _norm(incoming), _norm(outgoing))
                    )
                )
        return loss

    gradient = gradient_of([replace(rerun.in_fp32, loss_fn=loss_fn, loss_scale=scale)]) or {}
    return scale * _norm(gradient.values()), passages


def _norm(tensors: Any) -> float:
    return math.hypot(*(float(each.float().norm()) for each in tensors if each is not None))


def _return_line(function: Any) -> str | None:
    backward = inspect.unwrap(function.backward)
    try:
        lines, first = inspect.getsourcelines(backward)
    except OSError:
        return None
    returns = [
        node.lineno for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))) if isinstance(node, ast.Return)
    ]
    return f"{backward.__code__.co_filename}:{first + max(returns, default=1) - 1}"
