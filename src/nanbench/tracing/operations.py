"""One operation as the script itself runs it, and its place."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import ref

from torch import Tensor, nn

from nanbench.tracing.calls import Call
from nanbench.tracing.sites import users_line


class Place:
    """This is where in the script something happens. It keeps neither the module nor the weight alive."""

    def __init__(
        self, location: str | None, op: str | None = None, module: nn.Module | None = None, weight: Tensor | None = None
    ) -> None:
        """A weight stands for the module that owns it."""
        self.location = location
        self.op = op
        self.key = id(module), location  # the same for each operation of one line in one module
        self._module = None if module is None else ref(module)
        self._weight = None if weight is None else ref(weight)

    @property
    def module(self) -> nn.Module | None:
        return None if self._module is None else self._module()

    @property
    def weight(self) -> Tensor | None:
        return None if self._weight is None else self._weight()


@dataclass
class Operation:
    """This is one of torch's operations in a sampled update."""

    call: Call
    module: nn.Module | None
    result: Any = None
    twins: dict[int, Tensor] = field(default_factory=dict)  # in a shadowed update, what fp32 gives for each output

    @cached_property
    def place(self) -> Place:
        return Place(users_line(), self.call.name, self.module)

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [output for output in self.call.outputs(self.result) if output.numel()]
