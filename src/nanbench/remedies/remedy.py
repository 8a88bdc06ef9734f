"""`nanbench.Remedy`. Importing it needs no torch, so that a stored report prints at once."""

import json
import typing
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from nanbench.errors import InputError, require_known
from nanbench.files import parse_json, require_format
from nanbench.remedies.undo import Undo

if TYPE_CHECKING:
    from torch import nn

FORMAT = 1


@dataclass(frozen=True)
class Remedy:
    """This is a change that made a failing step finite. `str` gives its sentence, and `line` the code to paste."""

    kind: ClassVar[str]
    changes_model: ClassVar[bool] = True
    names_field: ClassVar[str | None] = None  # the field that holds names of the model's parts

    @property
    def line(self) -> str | None:
        if not self.changes_model:
            return None
        return f"undo = nanbench.Remedy.from_json({self.to_json()!r}).apply(model)"

    def apply(self, model: "nn.Module", *, keep_dtypes: bool = False) -> Undo:
        """Changes the live model, and returns what undoes that. The keys of its state dict stay as they are.

        With `keep_dtypes` its dtypes stay too, so that a checkpoint loads rightly into a model without the remedy.
        """
        if not self.changes_model:
            raise InputError(f'"{self}" changes the training and not the model, so it cannot be applied to one.')
        from nanbench.remedies.patching import applied, widen_buffers

        widened = () if keep_dtypes else self.modules_in_fp32
        return applied(lambda inner: [*widen_buffers(inner, widened), *self._change(inner)], model)

    @property
    def modules_in_fp32(self) -> tuple[str, ...]:
        """These are the modules whose half buffers become fp32."""
        return ()

    def by_model(self, split: Callable[[str], tuple[str | None, str]]) -> "list[tuple[str | None, Remedy]]":
        """Gives its part in each of several models. `split` gives a name's model, and the name within that."""
        if self.names_field is None:
            return [(None, self)]
        parts: dict[str | None, list[str]] = {}
        for model, own in map(split, getattr(self, self.names_field)):
            parts.setdefault(model, []).append(own)
        return [(model, replace(self, **{self.names_field: tuple(names)})) for model, names in parts.items()]

    def _change(self, model: "nn.Module") -> list[Undo]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"format": FORMAT, "kind": self.kind, **values}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @staticmethod
    def from_json(text: str) -> "Remedy":
        return Remedy.from_dict(parse_json(text, "The remedy"))

    @staticmethod
    def from_dict(stored: Any, where: object = "The remedy") -> "Remedy":
        if not isinstance(stored, dict):
            raise InputError(f"{where}: expected a JSON object, as `to_json` writes.")
        require_format(where, stored, FORMAT)
        kinds = {kind.kind: kind for kind in Remedy.__subclasses__()}
        require_known("kind of remedy", str(stored.get("kind")), kinds, where)
        kind = kinds[stored["kind"]]
        values = {name: value for name, value in stored.items() if name not in ("format", "kind")}
        types = {field.name: field.type for field in fields(kind)}
        if values.keys() != types.keys() or not all(_fits(values[name], wanted) for name, wanted in types.items()):
            raise InputError(f'{where}: "{kind.kind}" takes {", ".join(types) or "nothing"}, not {json.dumps(values)}.')
        return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


def _fits(value: Any, wanted: Any) -> bool:
    inner = typing.get_args(wanted)
    if inner:
        return isinstance(value, list) and bool(value) and all(_fits(item, inner[0]) for item in value)
    return type(value) is wanted or (wanted, type(value)) == (float, int)
