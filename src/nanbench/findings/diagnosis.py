"""The report that a diagnosis returns, and a saved incident's. Needs no torch, so that one prints at once."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from nanbench.errors import InputError
from nanbench.files import read_json, require_format
from nanbench.remedies.kinds import EditSource
from nanbench.remedies.remedy import Remedy

INCIDENT_FILE = "incident.json"
INCIDENT_FORMAT = 1
Result = Literal["passed", "failed", "could_not_run"]


def operation_words(op: str | None) -> str:
    """torch calls a cast `to`, which does not read as a name."""
    return "a cast" if op == "to" else op or ""


@dataclass(frozen=True)
class Diagnosis:
    """This says whether a step is healthy. If it is not, it says where, why, and which remedies made it pass."""

    ok: bool
    precision: str
    explanation: str
    phase: str | None = None
    module: str | None = None
    op: str | None = None
    location: str | None = None
    spoilt: str | None = None
    samples: list[int] = field(default_factory=list)
    fails_in_fp32: bool | None = None
    remedies: list[str] = field(default_factory=list)
    advice: str | None = None
    cures: list[Remedy] = field(default_factory=list)  # the remedies themselves; a stored report may have none
    replay: Result | None = None  # how the step ended when it was run again

    @classmethod
    def from_dict(cls, stored: Any, where: object) -> "Diagnosis":
        try:
            known = {part.name: stored[part.name] for part in fields(cls) if part.name in stored}
            known["cures"] = [Remedy.from_dict(remedy, where) for remedy in stored.get("cures", [])]
            return cls(**known)
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{where}: its diagnosis is damaged.") from None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"cures": [remedy.to_dict() for remedy in self.cures]}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        if self.ok:
            return f"Healthy in {self.precision}. {self.explanation}"
        return self.report(self._heading())

    def _heading(self) -> str:
        if self.spoilt == "stall":
            return f"The gradients underflow in {self.precision}, so the update moves little or nothing."
        if self.phase is None:
            why = "the step could not be run again" if self.replay == "could_not_run" else "that did not repeat"
            return f"A non-finite value reached the {self.spoilt} in {self.precision}, but {why}."
        given = {"input": "It was in the input already", "state": "It was in the model's state already"}
        what = (
            "A value raises an exception"
            if self.spoilt == "exception"
            else f"A non-finite value reaches the {self.spoilt}"
        )
        return f"{what} in {self.precision}. {given.get(self.phase, f'It first appears in the {self.phase} pass')}."

    def _where(self) -> str:
        """A Sequential's children have numbers, which do not read as names."""
        place = f"module {self.module}" if self.module and self.module.isdigit() else self.module
        if place == "" and self.phase not in ("input", None):
            place = "the model's top level or the loss function"
        return " in ".join(filter(None, (operation_words(self.op), place)))

    def _in_fp32(self) -> str | None:
        if not self.phase:
            return None
        if self.fails_in_fp32 is None:
            return "not known"
        if not self.fails_in_fp32:
            return "passes, so precision is the cause"
        if self.phase == "state" and self.remedies:
            return "fails too, as the damage is done; the step that did it may not"
        return "fails too, so precision is not the cause"

    def facts(self, samples: Sequence[object] | None = None, model: str | None = None) -> list[tuple[str, str]]:
        """`samples` are their names, where those are known. `model` says which, in a run that has several."""
        rows = [
            ("model", model),
            ("where", self._where()),
            ("line", self.location),
            ("why", self.explanation),
            ("samples", ", ".join(map(str, self.samples if samples is None else samples))),
            ("in fp32", self._in_fp32()),
            *((f"remedy {number}", remedy) for number, remedy in enumerate(self.remedies, 1)),
        ]
        if self.phase and not self.remedies:
            rows.append(("remedies", "None that was tried works. The code or the data must change."))
        rows.append(("advice", self.advice))
        return [(label, text) for label, text in rows if text]

    @property
    def change(self) -> tuple[str, Sequence[str]] | None:
        """This is the code of the first remedy, after the words that introduce it."""
        first = next(iter(self.cures), None)
        if isinstance(first, EditSource):
            return "Remedy 1, which was tried on this step:", first.diff
        if first and first.line:
            return "To apply remedy 1:", [first.line]
        return None

    def report(self, heading: str, samples: Sequence[object] | None = None, model: str | None = None) -> str:
        lines = [heading, *(labelled(label, text) for label, text in self.facts(samples, model))]
        if self.change:
            about, code = self.change
            lines += [f"  {about}", *(f"    {line}" for line in code)]  # unwrapped, so that it can be pasted
        return "\n".join(lines)


def labelled(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=f"  {label:10}",
        subsequent_indent=" " * 12,
        break_long_words=False,
        break_on_hyphens=False,
    )


def not_repeated(precision: str, spoilt: str, reasons: Sequence[str] = ()) -> Diagnosis:
    """A step that failed is never called healthy."""
    usual = "a kernel that sums in no fixed order, cuDNN's recurrent dropout, state outside the model, or another rank"
    why = " ".join(reasons) or f"That can come from {usual}."
    return Diagnosis(False, precision, f"Run again, the step did not fail. {why}", spoilt=spoilt, replay="passed")


def not_run(precision: str, spoilt: str, obstacle: str) -> Diagnosis:
    why = f"The step could not be run again, so its cause is not known: {obstacle.rstrip('.')}."
    return Diagnosis(False, precision, why, spoilt=spoilt, replay="could_not_run")


def read_incident(path: Path) -> tuple[Path, dict[str, Any]]:
    """Reads it from an incident's folder, its incident.json, or a diverged cell's folder or record."""
    folder = path.parent if path.is_file() else path
    for candidate in (folder, folder / "incident"):
        if (candidate / INCIDENT_FILE).is_file():
            about = read_json(candidate / INCIDENT_FILE)
            require_format(candidate / INCIDENT_FILE, about, INCIDENT_FORMAT)
            return candidate, about
    inside = sorted(folder.glob(f"*/{INCIDENT_FILE}"))
    hint = f" Did you mean {inside[0].parent}?" if inside else " A run without a NaN leaves none."
    raise InputError(f"{path}: no incident here (there is no {INCIDENT_FILE}).{hint}")
