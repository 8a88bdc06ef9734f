"""Saying in a sentence how an operation made a non-finite value, from its operands and a rerun in fp64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nanbench.tracing.calls import Call, is_real_or_complex, real_view
from nanbench.tracing.exact import in_fp64
from nanbench.tracing.sites import Site

_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_SHOWN_OPERANDS = 3
UNUSED_BRANCH = (
    "A value that torch.where or a mask drops still has a derivative, and 0 times an infinite one is NaN. "
    "Guard the operation's input, not its result, as in torch.where(keep, x, 1).sqrt()."
)
LOWER_THE_SCALE = "Lower the loss scale. If none holds, the gradient itself is exploding: bound it where it grows."
_FAST_PATHS = ("transformer_encoder_layer_fwd", "multi_head_attention")


@dataclass(frozen=True)
class Mechanism:
    """This is the explanation of one origin, with any advice that follows from it."""

    sentence: str
    advice: str | None  # a change to the code or the data. Unlike a remedy, it was not tried
    overflow: bool = False


SINGULAR = Mechanism(
    "A matrix is singular, or too near it to be solved or factorised.",
    "Add a small multiple of the identity to it (diagonal loading), and look for silent samples.",
)
UNSEEN_KERNEL = Mechanism(
    "This operation is the first to read it. A kernel outside torch, as of Triton, k2 or NumPy, wrote it into memory "
    "that this step had allocated, or nothing wrote there at all.",
    "Look at the call just before this line.",
)


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES.get(dtype, str(dtype))


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0:.3g}"


def _range(tensor: Tensor) -> str:
    values = real_view(tensor)
    finite = values[values.isfinite()]
    span = f"{_number(float(finite.min()))} to {_number(float(finite.max()))}" if finite.numel() else "nothing finite"
    return f"{span} ({dtype_name(values.dtype)})"


def _ranges(call: Call) -> str:
    shown = [_range(tensor) for tensor in call.operands if is_real_or_complex(tensor) and tensor.numel()]
    if shown:
        return f"its operands span {' and '.join(shown[:_SHOWN_OPERANDS])}"
    return "it has no tensor operand"


def is_masked_softmax(call: Call) -> bool:
    """Says whether it is a softmax whose only non-finite operands are -inf."""
    is_softmax = any(word in call.name for word in ("softmax", "attention", "logsumexp"))
    return is_softmax and all((tensor < math.inf).all() for tensor in call.operands if is_real_or_complex(tensor))


def given(name: str, phase: str, bad: Tensor) -> Mechanism:
    kinds = " and ".join(_number(value) for value in bad.float().nan_to_num(0, 1, -1).unique().mul(math.inf).tolist())
    sentence = f"{name} holds {kinds} in {bad.numel():,} place(s) before the step begins."
    if phase == "input":
        return Mechanism(sentence, "Check the files or stored features behind it; no precision can help.")
    return Mechanism(
        sentence,
        "Either it was never initialised, or an earlier step wrote it, which skipping an update does not undo. "
        "`nanbench watch` finds which.",
    )


def of_origin(call: Call, outputs: list[Tensor], born: list[Tensor], site: Site) -> Mechanism:
    """`call` has the operands as they were before the operation. `born` marks the elements to explain."""
    which = next(index for index, places in enumerate(born) if places.any())
    output = outputs[which]
    places = born[which]
    is_derivative = site.phase == "backward" and not site.by_hand
    subject = "The cast" if call.name == "to" else call.name
    if is_derivative:
        subject = f"The derivative of {site.op}"
    limit = f"{dtype_name(output.dtype)}'s limit of {_number(torch.finfo(output.dtype).max)}"
    made = _number(float(output[places][0]))

    exact = in_fp64(call, like=outputs)
    if which < len(exact) and (values := exact[which][places]).isfinite().any():
        values = values[values.isfinite()]
        peak = float(values[values.abs().argmax()])
        if abs(peak) <= torch.finfo(output.dtype).max:
            sentence = f"{subject} gives {made} where fp64 gives {_number(peak)}: a step inside it leaves the range"
            advice = _singular_advice(site, [], False) if output.dtype == torch.float32 else None
            return Mechanism(
                f"{sentence} of {dtype_name(output.dtype)}; {_ranges(call)}.",
                advice or "Compute it in a wider dtype.",
                True,
            )
        sentence = f"{subject} overflows: its result reaches {_number(peak)}, past {limit}; {_ranges(call)}."
        return Mechanism(sentence, _overflow_advice(call, peak, is_derivative), overflow=True)

    if call.name in _FAST_PATHS and _hides_a_whole_row(call):
        return Mechanism(
            f"{subject}, torch's fused path for inference, gives {made}. "
            "It takes any non-zero entry of a mask as hidden, "
            "and makes NaN of a row with no visible key.",
            "Call torch.backends.mha.set_fastpath_enabled(False), "
            "or give it a boolean mask that leaves each row a key.",
        )
    if made == "NaN" and site.phase == "forward" and is_masked_softmax(call):
        sentence = f"{subject} meets a row in which every score is -inf, and makes it 0 / 0 = NaN; {_ranges(call)}."
        return Mechanism(
            sentence, "Leave each row a visible key, or fill with torch.finfo(scores.dtype).min, not -inf."
        )
    if "ctc" in call.name and (found := _of_ctc(call, subject, made)):
        return found
    if made == "NaN" and ("nll_loss" in call.name or any(not tensor.numel() for tensor in call.operands)):
        sentence = f"{subject} averages over nothing, which is 0 / 0 = NaN: every element is masked out or ignored."
        return Mechanism(sentence, "Sum, and divide by a count of at least 1; or skip such a batch.")
    point = _operands_at(call, places)
    what = f"computes {call.name}({', '.join(map(_number, point))}) = {made}" if point else f"gives {made}"
    return Mechanism(
        f"{subject} {what}, as it would on these operands in any dtype; {_ranges(call)}.",
        _singular_advice(site, point, is_derivative),
    )


def of_runaway(call: Call, peak: float) -> Mechanism:
    sentence = f"Values grow without bound. Here {call.name} takes them to {_number(peak)}, and later they overflow."
    return Mechanism(sentence, "Bound what feeds back into them, such as a filter's pole or a gain.", overflow=True)


def of_exception(call: Call, error: Exception) -> Mechanism | None:
    """Explains an operation that refused a constant, as `masked_fill` does one that its dtype cannot hold."""
    dtypes = [tensor.dtype for tensor in call.operands if tensor.is_floating_point()]
    dtype = call.kwargs.get("dtype") or next(iter(dtypes), None)
    if not dtype or not dtype.is_floating_point:
        return None
    limit = torch.finfo(dtype).max
    values = [*call.args, *call.kwargs.values()]
    values += [float(tensor) for tensor in call.operands if not tensor.dim() and tensor.is_floating_point()]
    too_large = [value for value in values if isinstance(value, int | float) and limit < abs(value) < math.inf]
    if not (too_large and "overflow" in str(error)):
        return None
    sentence = f"{call.name} is given {_number(too_large[0])}, past {dtype_name(dtype)}'s limit of {_number(limit)}."
    return Mechanism(sentence, "Take the constant from the dtype, as in torch.finfo(scores.dtype).min.", overflow=True)


def _hides_a_whole_row(call: Call) -> bool:
    mask = call.by_name.get("mask")
    return mask is not None and bool((mask != 0).all(-1).any())


def _of_ctc(call: Call, subject: str, made: str) -> Mechanism | None:
    given = call.by_name
    frames, counts = (torch.as_tensor(given[name]).tolist() for name in ("input_lengths", "target_lengths"))
    labels = given["targets"].split(counts) if given["targets"].dim() == 1 else given["targets"]
    needed = [
        count + int((row[1:count] == row[: max(0, count - 1)]).sum()) for row, count in zip(labels, counts, strict=True)
    ]
    short = [(need, have) for need, have in zip(needed, frames, strict=True) if need > have]
    if short and not given.get("zero_infinity"):
        return Mechanism(
            f"{subject} is not finite: no alignment fits, "
            f"as a transcript needs {short[0][0]} frames and has {short[0][1]}, "
            f"counting a blank between repeats; {_ranges(call)}.",
            "Leave the sample out, subsample less, or pass zero_infinity=True.",
        )
    if given["log_probs"].isneginf().any():
        return Mechanism(
            f"{subject} gives {made} for a class whose log-probability is -inf. It subtracts that -inf from another.",
            "Mask the class with a finite value, such as -1e4.",
        )
    return None


def _operands_at(call: Call, places: Tensor) -> list[float]:
    """Returns an elementwise operation's operands at the first bad element."""
    if torch.Tag.pointwise not in call.op.tags or any(tensor.is_complex() for tensor in call.operands):
        return []
    index = tuple(places.nonzero()[0].tolist())
    try:
        values = [value.expand(places.shape)[index] if isinstance(value, Tensor) else value for value in call.args]
    except RuntimeError:  # it wrote more than one output
        return []
    return [float(value) for value in values if isinstance(value, Tensor | int | float)]


def _overflow_advice(call: Call, peak: float, is_derivative: bool) -> str:
    if is_derivative:
        return LOWER_THE_SCALE
    is_masked = any(
        (tensor == torch.finfo(tensor.dtype).min).any() for tensor in call.operands if tensor.is_floating_point()
    )
    if is_masked or (peak < 0 and math.log10(-peak) % 1 < 1e-3):  # masks are a dtype's minimum, or a power of ten
        return "If this is a mask, fill with torch.finfo(scores.dtype).min, or add it in fp32."
    if call.name == "to":
        return "If autocast makes this cast, turn it off around this line. Or scale the value down first."
    if call.name in ("bmm", "baddbmm"):
        return "If these are attention scores, compute them in fp32. If they grew in training, lower the learning rate."
    if call.name.startswith("exp"):
        return "Subtract the maximum first, or use a function that needs no bare exp: logsumexp, softplus or sigmoid."
    advice = "Normalise what goes into it, or keep it and what reads it in fp32."
    if call.name in ("addmm", "mm", "linear"):
        return f"{advice} If it grew in training, lower the learning rate too, or another layer may follow."
    return advice


def _singular_advice(site: Site, point: list[float], is_derivative: bool) -> str | None:
    op = site.op or ""
    if is_derivative and len(point) == 2 and point[0] == 0 and not op.startswith("log"):  # no gradient arrives there
        return UNUSED_BRANCH
    if op.startswith(("log", "sqrt")) and not is_derivative and point and point[0] < -1e-4:
        return f"The argument of {op} is negative, by more than rounding. Find what puts that value there."
    if op.startswith(("log", "xlogy", "binary_cross")):
        return (
            "Put a floor under the logarithm's argument. If that is a probability, compute the loss from logits "
            "(softplus, logsigmoid): dropping infinite terms afterwards leaves 0 / 0 in the gradient."
        )
    if op.startswith(("sqrt", "rsqrt", "pow", "std", "hypot")) or "norm" in op:
        return "Add an epsilon under the root, one that the dtype can hold, and keep its argument positive."
    if any(map(math.isinf, point)):
        return "Select with masked_fill or torch.where, and do no arithmetic on the infinite values."
    if op.startswith(("div", "reciprocal")):
        return "Put a floor under the divisor, one that the dtype can hold, and look for silent or empty samples."
    if op.startswith(("acos", "asin", "atanh", "erfinv")):
        return f"Clamp the argument of {op} strictly inside its domain, in fp32: in half, 1 - 1e-6 is 1."
    if op.startswith(("angle", "atan2", "abs")):
        return "Replace values near zero by a harmless one before it: its derivative divides by their square."
    return None
