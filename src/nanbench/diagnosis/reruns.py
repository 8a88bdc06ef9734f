"""One training step, which can be run again and again under other conditions."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanbench.diagnosis.batches import copied
from nanbench.diagnosis.draws import Draws
from nanbench.diagnosis.guards import CheckedArguments, allow_recurrent_backward, without_tf32
from nanbench.diagnosis.progress import count_pass
from nanbench.diagnosis.tracer import Origin, Tracer
from nanbench.errors import InputError
from nanbench.findings.diagnosis import Result
from nanbench.precision.emulation import installed, sums_left_in_half
from nanbench.precision.policy import arithmetic, dtype_of, no_autocast, weights_dtype
from nanbench.precision.regions import custom_backwards_emulated
from nanbench.remedies.remedy import Remedy
from nanbench.torch_compat.collectives import alone
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import named_tensors, recast
from nanbench.torch_compat.wrappers import eagerly, really_in, unwrapped
from nanbench.tracing.exceptions import first_line, is_out_of_memory, symptom_of
from nanbench.tracing.graphs import graph_nodes
from nanbench.tracing.sites import Site
from nanbench.tracing.snapshot import plain_tensors
from nanbench.tracing.state import is_finite, is_newly_spoilt, is_spoilt, left_as_found, named_state

LossFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Ending:
    """This says how one run of a step ended."""

    loss: float
    spoilt: str | None  # the first of "loss", "gradients" and "buffers" that is not finite, or "exception"
    origin: Origin | None = None
    error: Exception | None = None
    stands_still: bool = False  # there are gradients, and every one is zero


class Trial(NamedTuple):
    """One that could not run says nothing about the fault, so it has neither passed nor failed."""

    result: Result
    obstacle: str | None = None

    @classmethod
    def stopped_by(cls, error: Exception) -> "Trial":
        return cls("could_not_run", "it ran out of memory" if is_out_of_memory(error) else first_line(error))

    @property
    def passed(self) -> bool:
        return self.result == "passed"

    @property
    def failed(self) -> bool:
        return self.result == "failed"


def convert(module: nn.Module, batch: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """Changes what is in the dtype `old`, in the module and in the returned batch. Use it inside `left_as_found`."""
    for tensor in (named_state(module) | plain_tensors(module)).values():
        if tensor.dtype == old != new:
            tensor.data = tensor.data.to(new)
    return recast(batch, {old}, new)


def scalar_loss(loss_fn: LossFunction, model: nn.Module, batch: Any) -> Tensor:
    loss = loss_fn(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"loss_fn(model, batch) must return the loss as a tensor of one element, not {found}.")
    return loss


def backward_into(model: nn.Module, loss: Tensor) -> None:
    """Any weight outside the model, such as a criterion's, keeps the gradient that it had."""
    own = set(model.parameters())
    leaves = (getattr(node, "variable", None) for node in graph_nodes(loss))
    others = {leaf: leaf.grad for leaf in leaves if isinstance(leaf, Tensor) and leaf not in own}
    for leaf in others:
        leaf.grad = None
    try:
        loss.backward()  # not with `inputs`, which reentrant checkpointing refuses
    finally:
        for leaf, gradient in others.items():
            leaf.grad = gradient


@dataclass(frozen=True)
class Rerun:
    """This is a step with the conditions to run it under. `replace` gives the same step under others."""

    model: nn.Module
    loss_fn: LossFunction
    batch: Any
    precision: str
    loss_scale: float
    whole_model: bool
    remedy: Remedy | None = None
    mend_state: bool = False
    backward: bool = True
    symptom: str | None = None  # of the exception that is this step's failure; any other is a refusal
    # The precision in which `loss_fn` runs by itself, with the script's own autocast. That one is left just as it is.
    as_written: str | None = None
    around_backward: Callable[[], AbstractContextManager[Any]] = nullcontext
    attributes: tuple[str, ...] = ()  # plain tensors that must stay finite, as buffers must
    keep_dtypes: bool = False  # the remedy is applied as --mend would apply it
    draws: Draws = field(default_factory=Draws)  # shared by all the reruns that are made from this one

    @classmethod
    def of(
        cls,
        model: nn.Module,
        loss_fn: LossFunction,
        batch: Any,
        precision: str,
        loss_scale: float,
        whole_model: bool | None,
    ) -> "Rerun":
        """Makes one from a user's arguments. Unless told, a model with half weights runs as a whole in half."""
        dtype_of(precision)
        if not 0 < loss_scale < math.inf:
            raise InputError(f"loss_scale must be a positive number, not {loss_scale}.")
        is_whole = weights_dtype(model) in HALF_DTYPES if whole_model is None else whole_model
        return cls(model, loss_fn, batch, precision, loss_scale, is_whole)

    @contextmanager
    def staged(self) -> Iterator[tuple[nn.Module, Any]]:
        """Gives the model and a copy of the batch, under these conditions. All is put back, the random state too."""
        model = unwrapped(self.model)
        count_pass()
        with left_as_found(model), torch.enable_grad(), no_autocast(), eagerly(), ExitStack() as stack:
            torch.clear_autocast_cache()  # inside an open region it would hand one rerun's casts to the next
            old = weights_dtype(model)
            new = torch.float32 if old in HALF_DTYPES else old
            if self.whole_model:
                new = dtype_of(self.precision)
            if self.as_written:
                old = dtype_of(self.as_written)
                new = dtype_of(self.precision)
            batch = copied(convert(model, self.batch, old, new))
            if self.mend_state:
                for tensor in (named_state(model) | plain_tensors(model)).values():
                    tensor.data = tensor.data.masked_fill(tensor.isnan() | tensor.isposinf(), 1)
            if self.remedy:
                stack.callback(self.remedy.apply(model, keep_dtypes=self.keep_dtypes))
            if self.precision != "fp32" and not self.as_written:
                stack.enter_context(installed())  # for a checkpoint's second pass too
            if self.precision != self.as_written:
                stack.enter_context(really_in(dtype_of(self.precision)))
            if self.precision == "fp32" and self.as_written != "fp32":
                stack.enter_context(without_tf32())
            if any(weight.is_cuda for weight in model.parameters()):
                allow_recurrent_backward(model)
                stack.enter_context(CheckedArguments())
            stack.enter_context(alone())
            yield model, batch

    def passes(self, model: nn.Module, batch: Any) -> Tensor:
        """Runs the forward and the backward pass, inside `staged`. Returns the loss."""
        with self._arithmetic(model):
            loss = scalar_loss(self.loss_fn, model, batch)
        # A non-finite loss settles the matter, and its backward pass would only spread it.
        if self.backward and loss.requires_grad and is_finite(loss):
            is_emulated = loss.is_cpu and self.precision != "fp32" and not self.as_written
            with self.around_backward(), custom_backwards_emulated() if is_emulated else nullcontext():
                backward_into(model, loss.float() * self.loss_scale)
        return loss.detach()

    def run(self, *, traced: bool = False) -> Ending:
        tracer = Tracer() if traced else None
        error = None
        with self.staged() as (model, batch):
            buffers = {name: buffer.clone() for name, buffer in self._buffers(model).items()}
            with self._tracing(tracer, model, batch) if tracer else nullcontext(), self.draws.held(record=traced):
                try:
                    loss = self.passes(model, batch)
                except Exception as caught:
                    error = caught
            if error:
                origin = tracer and tracer.origin_of(error)
                if origin:
                    return Ending(math.nan, "exception", origin, error)
                raise error
            gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
            # A watch has seen the buffers before the step, so one that held an infinity then is meant to.
            is_bad = is_newly_spoilt if self.as_written else is_spoilt
            spoilt = {
                "loss": [] if is_finite(loss) else [loss],
                "gradients": [gradient for gradient in gradients if not is_finite(gradient)],
                "buffers": [
                    buffer for name, buffer in self._buffers(model).items() if is_bad(buffer, buffers.get(name))
                ],
            }
            first = next((name for name, tensors in spoilt.items() if tensors), None)
            origin = tracer.first_origin(spoilt[first]) if tracer and first else None
            stands_still = bool(gradients) and not any(gradient.is_sparse or gradient.any() for gradient in gradients)
            return Ending(float(loss), first, origin, stands_still=stands_still)

    @property
    def in_fp32(self) -> "Rerun":
        return replace(self, precision="fp32", loss_scale=1)

    def trial(self) -> Trial:
        try:
            return Trial("failed" if self.run().spoilt else "passed")
        except Exception as error:
            is_the_fault = symptom_of(error) == self.symptom or "without overflow" in str(error)
            return Trial("failed") if is_the_fault else Trial.stopped_by(error)

    def _buffers(self, model: nn.Module) -> dict[str, Tensor]:
        plain = plain_tensors(model) if self.attributes else {}
        return dict(model.named_buffers()) | {name: plain[name] for name in self.attributes if name in plain}

    def _arithmetic(self, model: nn.Module) -> AbstractContextManager[None]:
        if self.as_written:
            return nullcontext()
        device = next((tensor.device for tensor in named_state(model).values()), torch.device("cpu"))
        return arithmetic(self.precision, whole_model=self.whole_model, device=device)

    @staticmethod
    @contextmanager
    def _tracing(tracer: Tracer, model: nn.Module, batch: Any) -> Iterator[None]:
        for name, tensor in named_tensors(batch):
            tracer.mark_given(tensor, Site("input", ""), name)
        for name, tensor in (named_state(model) | plain_tensors(model)).items():
            tracer.mark_given(tensor, Site("state", name.rpartition(".")[0]), name)
        with tracer.sites.following(model), sums_left_in_half(), tracer:
            yield
