"""The report that a diagnosis returns, and a saved incident's. Needs no torch, so that one prints at once."""

import json
import textwrap
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from nanbench.errors import InputError
from nanbench.files import read_json, require_format
from nanbench.remedies.remedy import Remedy

INCIDENT_FILE, INCIDENT_FORMAT = "incident.json", 1


@dataclass(frozen=True)
class Diagnosis:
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

    @classmethod
    def from_dict(cls, stored: Any, where: object) -> "Diagnosis":
        try:
            known = {part.name: stored[part.name] for part in fields(cls) if part.name in stored}
            known["cures"] = [Remedy.from_dict(cure, where) for cure in stored.get("cures", [])]
            return cls(**known)
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{where}: its diagnosis is damaged.") from None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"cures": [cure.to_dict() for cure in self.cures]}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)

    def __str__(self) -> str:
        if self.ok:
            return f"Healthy in {self.precision}. {self.explanation}"
        born = {"input": "It was in the input already", "state": "It was in the model's state already"}
        heading = born.get(self.phase or "", f"It was born in the {self.phase} pass")
        place = self.module or ("" if self.phase == "input" else "the model's top level or the loss function")
        fp32 = {True: "fails too, so precision is not the cause", False: "holds, so precision is the cause"}
        if self.phase == "state":
            fp32[True] = "fails too, as the damage is done; the step that did it may not"
        rows = [
            ("where", f"{self.op} in {place}" if self.op else place),
            ("line", self.location),
            ("why", self.explanation),
            ("samples", ", ".join(map(str, self.samples))),
            ("in fp32", "could not be run" if self.fails_in_fp32 is None else fp32[self.fails_in_fp32]),
            *((f"remedy {number}", remedy) for number, remedy in enumerate(self.remedies, 1)),
            ("remedies", None if self.remedies else "None that was tried works. The code or the data must change."),
            ("advice", self.advice),
        ]
        lines = [
            textwrap.fill(
                text,
                100,
                initial_indent=f"  {label:10}",
                subsequent_indent=" " * 12,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for label, text in rows
            if text
        ]
        if self.cures and self.cures[0].line:  # unwrapped, so that it can be pasted
            lines += ["  To apply remedy 1:", f"    {self.cures[0].line}"]
        return "\n".join([f"A non-finite value reaches the {self.spoilt} in {self.precision}. {heading}.", *lines])


def read_incident(path: Path) -> tuple[Path, dict[str, Any]]:
    """From an incident's folder, its incident.json, or a diverged cell's folder or record."""
    folder = path.parent if path.is_file() else path
    for candidate in (folder, folder / "incident"):
        if (candidate / INCIDENT_FILE).is_file():
            about = read_json(candidate / INCIDENT_FILE)
            require_format(candidate / INCIDENT_FILE, about, INCIDENT_FORMAT)
            return candidate, about
    inside = sorted(folder.glob(f"*/{INCIDENT_FILE}"))
    hint = f" Did you mean {inside[0].parent}?" if inside else " A run that did not diverge leaves none."
    raise InputError(f"{path}: no incident here (there is no {INCIDENT_FILE}).{hint}")
