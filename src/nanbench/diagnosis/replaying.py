"""Turning a part of the tape into a model, a batch and a `loss_fn`, which the diagnosis takes as it would a user's."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.capture.tape import AutocastState, Constant, Node, Weight, followed, outputs_of
from nanbench.diagnosis.reruns import Rerun
from nanbench.precision.policy import no_autocast
from nanbench.torch_compat import private, sharding
from nanbench.torch_compat.dtypes import HALF_DTYPES
from nanbench.torch_compat.nested import map_tensors, recast, tensors_in
from nanbench.torch_compat.patches import patch
from nanbench.torch_compat.wrappers import unwrapped
from nanbench.tracing.models import Models
from nanbench.tracing.sites import call_as_if_from
from nanbench.tracing.snapshot import Snapshot, may_remember
from nanbench.tracing.state import random_state, set_random_state


@contextmanager
def unnoticed() -> Iterator[None]:
    """The script's output and random numbers stay what they would have been."""
    randomness = random_state()
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.inference_mode(False), torch.autograd.set_detect_anomaly(False):
                yield
    finally:
        logging.disable(disabled)
        set_random_state(randomness)


class _HalfSpy(private.TorchDispatchMode):
    """This mode notes the half dtypes that a pass computes in."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.dtypes.update(tensor.dtype for tensor in tensors_in(result))
        return result

    @property
    def precision(self) -> str:
        """cuDNN runs recurrent layers in fp16 even under bf16, so bf16 decides."""
        if torch.bfloat16 in self.dtypes:
            return "bf16"
        return "fp16" if torch.float16 in self.dtypes else "fp32"


class Replay:
    """This runs one node again, and all that led to it. Without a `place`, the node is a call that raised."""

    def __init__(self, node: Node, place: int | None, models: Models, backward: AutocastState | None = None) -> None:
        self.node = node
        self.models = models
        self._place = place
        self._backward = backward
        self.nodes = node.ancestry()
        self.constants: dict[str, Constant] = {}
        for each in self.nodes:
            for number, source in enumerate(each.sources, 1):
                if isinstance(source, Constant) and not followed(source) and source not in self.constants.values():
                    name = f"Tensor {number} given to {each.name}"
                    self.constants[name + " (again)" * sum(other.startswith(name) for other in self.constants)] = source
        self._names = {constant: name for name, constant in self.constants.items()}
        self._stand_ins: dict[int, Tensor] = {}
        self._halves: dict[Node, list[int]] = {}
        self._widened: dict[Node, bool] = {}  # each with whether it keeps its autocast

    @property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(unwrapped(module) for node in self.nodes for module in node.modules))

    @property
    def is_inside_autocast(self) -> bool:
        return bool(self._backward and any(self._backward.dtypes))

    @property
    def is_evaluation(self) -> bool:
        calls = [node for node in self.nodes if node.has_weights]
        return bool(calls) and not any(node.autocast.gradients for node in calls) and not calls[-1].training

    def _everything(self) -> list[nn.Module]:
        return list(dict.fromkeys(part for module in (self.models.whole, *self.modules) for part in module.modules()))

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """In the block, the modules remember what they did before the step."""
        now = Snapshot(filter(may_remember, self._everything()))
        try:
            for snapshot in filter(None, (node.snapshot for node in self.nodes[::-1])):
                snapshot.restore()
            yield
        finally:
            now.restore()

    @contextmanager
    def opened(self, loss_scale: float, whole_weights: Mapping[int, Tensor]) -> Iterator[Rerun]:
        """Gives the step as the script ran it, on stand-ins for the weights.

        So DDP, hooks and open graphs notice nothing.
        """
        model = self.models.whole
        everything = self._everything()
        if any(map(sharding.is_sharded_otherwise, everything)) or (
            any(map(sharding.is_fsdp2, everything)) and not whole_weights
        ):
            raise RuntimeError("its weights are sharded over the ranks")
        with unnoticed(), self.rewound(), ExitStack() as restore:
            self._put_stand_ins(model, whole_weights, None, restore)
            self._stateless = [each for each in everything if may_remember(each) and each not in set(model.modules())]
            self._modes = {node.modules[0]: node.modules[0].training for node in self.nodes if node.modules}
            batch = {name: constant.value for name, constant in self.constants.items()}
            rerun = Rerun(model, self._loss, batch, "fp32", loss_scale, False, backward=False, as_written="fp32")
            with suppress(Exception), _HalfSpy() as spy:
                rerun.run()
            rerun = replace(rerun, precision=spy.precision, as_written=spy.precision)
            yield replace(rerun, backward=True, around_backward=self._backward.entered) if self._backward else rerun

    def _put_stand_ins(
        self, module: nn.Module, whole: Mapping[int, Tensor], dtype: torch.dtype | None, restore: ExitStack
    ) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            return
        dtype = sharding.unshard(module, restore) if sharding.is_fsdp2(module) else dtype
        own = private.own_parameters(module)
        restore.callback(own.update, dict(own))
        for name, weight in own.items():
            if weight is not None and not nn.parameter.is_lazy(weight):
                value = whole[id(weight)].to(weight.device, dtype) if id(weight) in whole else weight.data
                stand_in = self._stand_ins.setdefault(id(weight), nn.Parameter(value, weight.requires_grad))
                own[name] = self._stand_ins[id(stand_in)] = stand_in
        for name in ("log", "log_dict") if hasattr(module, "training_step") else ():  # Lightning's
            patch(restore, module, name, lambda *_, **__: None)
        for child in module.children():
            self._put_stand_ins(child, whole, dtype, restore)

    def half_operands(self, rerun: Rerun) -> dict[Node, list[int]]:
        """Gives the places of each call's tensors that are in half precision."""
        self._halves = {}
        replace(rerun, backward=False).trial()
        return self._halves

    @contextmanager
    def widening(self, nodes: list[Node], *, keeps_autocast: bool) -> Iterator[None]:
        """In the block, these calls get their operands in fp32."""
        self._widened = dict.fromkeys(nodes, keeps_autocast)
        try:
            yield
        finally:
            self._widened = {}

    def tensors_given_to(self, first: Node) -> list[Tensor]:
        """Computes the arguments of a call that no call of a module comes before."""
        batch = {name: constant.value.clone() for name, constant in self.constants.items()}
        made: dict[Node, list[Tensor]] = {}
        with unnoticed():
            for node in first.ancestry()[:-1]:
                made[node] = _run(node, self._values(node, batch, made))
            return [value.detach() for value in self._values(first, batch, made)]

    def _values(self, node: Node, batch: dict[str, Tensor], made: dict[Node, list[Tensor]]) -> Iterator[Tensor]:
        for source in node.sources:
            if isinstance(source, Constant) and source in self._names:
                yield batch[self._names[source]]
            elif output := followed(source):
                yield made[output.node][output.place]
            elif isinstance(source, Weight) and (weight := source.reference()) is not None:
                yield self._stand_ins.get(id(weight), weight)
            else:
                raise RuntimeError("one of its weights no longer exists")

    def _loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        made: dict[Node, list[Tensor]] = {}
        modes = dict(self._modes)
        with ExitStack() as restore:
            restore.callback(Snapshot(self._stateless).restore)  # a criterion is no part of the model
            for node in self.nodes:
                if node.modules and modes[node.modules[0]] != node.training:
                    modes[node.modules[0].train(node.training)] = node.training
                values = list(self._values(node, batch, made))
                self._halves[node] = [place for place, each in enumerate(values) if each.dtype in HALF_DTYPES]
                if node in self._widened:
                    values = recast(values, HALF_DTYPES, torch.float32)
                made[node] = _run(node, iter(values), keeps_autocast=self._widened.get(node, True))
        if self._place is None:
            return torch.zeros(())
        output = made[self.node][self._place]
        if output.numel() == 1:
            return output.sum()
        return output.masked_fill(~(output.isnan() | (output == math.inf)), 0).sum()


def _run(node: Node, values: Iterator[Tensor], *, keeps_autocast: bool = True) -> list[Tensor]:
    if node.expired:
        raise RuntimeError("the update had more calls than the watch keeps")
    args, kwargs = map_tensors(lambda _: next(values), node.template)
    if node.scale is not None:
        return [next((each for each in tensors_in(args) if each.requires_grad), tensors_in(args)[0])]
    if node.randomness:
        set_random_state(node.randomness)
    callee = node.callee
    while isinstance(callee, nn.Module) and (original := private.compiled_original(callee)) is not None:
        callee = original
    with node.autocast.entered(), ExitStack() as restore:
        if not keeps_autocast:
            restore.enter_context(no_autocast())
        for generator in (value for value in kwargs.values() if isinstance(value, torch.Generator)):
            restore.callback(generator.set_state, generator.get_state())
        result = call_as_if_from(node.location, callee, *args, **kwargs)
    return outputs_of(node.name, args, result)
