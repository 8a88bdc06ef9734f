"""Following every non-finite element back to its origin.

Each storage that holds one has a shadow, with the number of each such element's origin. Views share it for free.
When an operation returns non-finite values, it is run again with its non-finite operands healed: what is still
bad was born here, and the rest is inherited from whichever origin alone brings it about. So a mask's -inf and an
overflow can lie in one tensor, and only the one that does the harm is blamed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from nanbench.diagnosis import mechanisms
from nanbench.diagnosis.constants import LostConstants
from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call, clone_in_place, is_real_or_complex, real_view
from nanbench.tracing.exceptions import may_be_numerical, tensors_by_frame
from nanbench.tracing.sites import Site, Sites

_MOST_ORIGINS_TOLD_APART = 6
_UNKNOWN = -1
# No healthy value is near the root of fp32's limit. Where they pass it while growing, values have run away.
_RUNAWAY = 1e19
_GROWING = 1e15


@dataclass(frozen=True)
class Origin:
    """This is an operation that made a non-finite value from finite ones, or the place where one was given."""

    site: Site
    mechanism: mechanisms.Mechanism
    deliberate: bool = False  # an infinity that someone wrote on purpose, as masks are
    given: str | None = None  # the name of a tensor that was non-finite before the step


def _fill(values: Tensor, places: Tensor, number: int) -> None:
    """Writes through positions in the storage, as an expanded tensor cannot be written to."""
    whole = values.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
    positions = torch.arange(len(whole), device=whole.device)
    whole[positions.as_strided(values.shape, values.stride(), values.storage_offset())[places]] = number


def _largest(tensors: list[Tensor]) -> float:
    sizes = (
        real_view(each).abs().nan_to_num(0, 0).max() for each in tensors if is_real_or_complex(each) and each.numel()
    )
    return max(map(float, sizes), default=0)


class Tracer(TorchDispatchMode):
    """This mode labels each non-finite element with its origin, and hands the labels on through every operation."""

    def __init__(self) -> None:
        super().__init__()
        self.sites = Sites()
        self._refusal: tuple[str, Origin | None] = "", None  # the last operation that raised
        self._origins: list[Origin] = []
        self._constants = LostConstants()
        self._runaway: Origin | None = None
        self._allocated: WeakSet[Any] = WeakSet()  # in this step, for a kernel outside torch to fill
        self._shadows: WeakKeyDictionary[Any, dict[int, Tensor]] = WeakKeyDictionary()

    def mark_given(self, tensor: Tensor, site: Site, name: str) -> None:
        """Notes what is non-finite in a batch, a weight or a buffer before the step begins."""
        if not is_real_or_complex(tensor):
            return
        values = real_view(tensor.detach())
        for places, deliberate in ((values.isnan() | values.isposinf(), False), (values.isneginf(), True)):
            if places.any():
                origin = Origin(site, mechanisms.given(name, site.phase, values[places]), deliberate, name)
                self._label(values, places, self._add(origin))

    def first_origin(self, tensors: Iterable[Tensor]) -> Origin | None:
        """Returns the earliest origin among the non-finite elements of these tensors."""
        found = {
            number for tensor in filter(is_real_or_complex, tensors) for number in self._numbers(real_view(tensor))
        }
        if found - {_UNKNOWN}:
            return self._origins[self._ranked(found - {_UNKNOWN})[0]]
        return None

    def origin_of(self, error: BaseException) -> Origin | None:
        """Returns the origin of an exception that a non-finite value or a dtype's limit caused.

        A mask's -inf explains none.
        """
        if not may_be_numerical(error):
            return None
        found = [
            self._refusal[1] if self._refusal[0] == str(error) else None,
            *map(self.first_origin, tensors_by_frame(error)),
        ]
        return next((origin for origin in found if origin and not origin.deliberate), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        site = self.sites.current(func, call.operands)
        if not call.computes:
            result = call.run()
            self._allocated.update(each.untyped_storage() for each in call.outputs(result) if call.allocates)
            return result
        overwritten = {id(tensor): tensor.clone() for tensor in call.written}
        try:
            result = call.run()
        except RuntimeError as error:
            mechanism = mechanisms.of_exception(call, error)
            self._refusal = str(error), Origin(site, mechanism) if mechanism else self.first_origin(call.operands)
            if isinstance(error, torch.linalg.LinAlgError):
                given = (each for each in self._origins if not (each.deliberate or "linalg" in (each.site.op or "")))
                singular = Origin(replace(site, op=call.by_name.get("api_name", site.op)), mechanisms.SINGULAR)
                self._refusal = str(error), next(given, singular)
            raise
        outputs = call.outputs(result)
        if not all(bool(output.isfinite().all()) for output in outputs):
            self._attribute(call, overwritten, outputs, site)
        elif not self._runaway and site.phase == "forward" and (peak := _largest(outputs)) > _RUNAWAY:
            before = _largest([overwritten.get(id(each), each) for each in call.operands])
            self._runaway = Origin(site, mechanisms.of_runaway(call, peak)) if _GROWING < before <= _RUNAWAY else None
        self._constants.note(call, outputs)
        return result

    def _attribute(self, call: Call, overwritten: dict[int, Tensor], outputs: list[Tensor], site: Site) -> None:
        before = call.with_tensors(lambda tensor: overwritten.get(id(tensor), tensor))
        labels = {
            id(operand): self._operand_labels(original, operand, site)
            for original, operand in zip(call.operands, before.operands, strict=True)
            if is_real_or_complex(operand) and not operand.isfinite().all()
        }
        inherited = self._ranked({int(number) for some in labels.values() for number in some.unique()} - {_UNKNOWN})
        bad = [~output.isfinite() for output in outputs]
        blamed = [torch.full_like(places, _UNKNOWN, dtype=torch.int32) for places in bad]

        def blame(where: list[Tensor], number: int) -> None:
            for numbers, places, these in zip(blamed, bad, where, strict=True):
                numbers.masked_fill_(places & these & (numbers == _UNKNOWN), number)

        def bad_with_only(kept: int | None) -> list[Tensor]:
            def heal(tensor: Tensor) -> Tensor:
                healed = clone_in_place(tensor)
                numbers = labels.get(id(tensor))
                if numbers is not None:
                    _fill(
                        real_view(healed), (numbers != _UNKNOWN) & (numbers != (_UNKNOWN if kept is None else kept)), 1
                    )
                return healed

            again = before.with_tensors(heal).rerun(like=outputs)
            if again:
                return [~output.isfinite() for output in again]
            return [torch.zeros_like(places) for places in bad]

        born = [places & alone for places, alone in zip(bad, bad_with_only(None), strict=True)] if inherited else bad
        if any(places.any() for places in born):
            written_on_purpose = call.has_infinite_constant and not any(output.isnan().any() for output in outputs)
            mechanism = mechanisms.of_origin(before, outputs, born, site)
            lost = None if mechanism.overflow else self._constants.behind(call)
            origin = Origin(site, lost.named_in(mechanism) if lost else mechanism, written_on_purpose)
            is_the_last_straw = _largest(before.operands) > _RUNAWAY
            blame(born, self._add(self._runaway if self._runaway and is_the_last_straw else origin))
        for number in inherited[:_MOST_ORIGINS_TOLD_APART] if len(inherited) > 1 else []:
            blame(bad_with_only(number), number)
        if inherited:
            blame(bad, inherited[0])
        self._blame_misuse_of_masks(before, outputs, blamed, inherited, site)
        for output, places, numbers in zip(outputs, bad, blamed, strict=True):
            if places.any():
                self._shadow(output).copy_(numbers)

    def _blame_misuse_of_masks(
        self, call: Call, outputs: list[Tensor], blamed: list[Tensor], inherited: list[int], site: Site
    ) -> None:
        """A deliberate infinity is no fault. The operation that makes a NaN of it is."""
        for number in inherited:
            origin = self._origins[number]
            # A -inf in a batch or a weight is a mask only if it is used as one.
            if not origin.deliberate or (
                origin.site.phase in ("input", "state") and not mechanisms.is_masked_softmax(call)
            ):
                continue
            spoilt = [output.isnan() & (numbers == number) for output, numbers in zip(outputs, blamed, strict=True)]
            if any(places.any() for places in spoilt):
                new = self._add(Origin(site, mechanisms.of_origin(call, outputs, spoilt, site)))
                for numbers, places in zip(blamed, spoilt, strict=True):
                    numbers.masked_fill_(places, new)

    def _operand_labels(self, original: Tensor, operand: Tensor, site: Site) -> Tensor:
        """Returns the origin of each non-finite element. One with none came from a constant or a plain attribute."""
        values = real_view(operand)
        shadow = self._shadow(real_view(original))
        bad = ~values.isfinite()
        strangers = bad & (shadow == _UNKNOWN)
        if strangers.any():
            is_mask = not values[strangers].isnan().any()
            mechanism = mechanisms.given("a tensor made outside this step", "state", values[strangers])
            origin = Origin(site if is_mask else Site("state", site.module, site.op, site.location), mechanism, is_mask)
            if original.untyped_storage() in self._allocated:
                origin = Origin(site, mechanisms.UNSEEN_KERNEL, is_mask)
            self._label(real_view(original), strangers, self._add(origin))
        return shadow.masked_fill(~bad, _UNKNOWN)

    def _add(self, origin: Origin) -> int:
        self._origins.append(origin)
        return len(self._origins) - 1

    def _ranked(self, numbers: set[int]) -> list[int]:
        return sorted(numbers, key=lambda number: (self._origins[number].deliberate, number))

    def _numbers(self, values: Tensor) -> list[int]:
        return self._shadow(values)[~values.isfinite()].unique().tolist()

    def _label(self, values: Tensor, places: Tensor, number: int) -> None:
        _fill(self._shadow(values), places, number)

    def _shadow(self, values: Tensor) -> Tensor:
        return self._whole_shadow(values).as_strided(values.shape, values.stride(), values.storage_offset())

    def _whole_shadow(self, values: Tensor) -> Tensor:
        storage = values.untyped_storage()
        width = values.element_size()
        by_width = self._shadows.setdefault(storage, {})
        length = math.ceil(storage.nbytes() / width)
        if width not in by_width or len(by_width[width]) != length:
            by_width[width] = torch.full((length,), _UNKNOWN, dtype=torch.int32, device=values.device)
        return by_width[width]
