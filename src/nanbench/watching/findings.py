"""findings.json: one finding for each cause, the first cause first. Every process of a run merges its own into it."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nanbench.diagnosis.findings import Diagnosis, labelled
from nanbench.errors import InputError
from nanbench.files import read_json, require_format, write_json

FINDINGS_FILE, FORMAT = "findings.json", 1
Stage = Literal["input", "forward", "backward", "clip", "optimizer", "state", "evaluation", "stall"]
Cause = tuple[str | None, str | None, str]
_HEADINGS = {
    "input": "a non-finite value comes in with the data",
    "forward": "the forward pass fails",
    "backward": "the backward pass makes a gradient non-finite",
    "clip": "what is done to the gradients before the step spoils the update",
    "optimizer": "the optimizer's step makes a weight non-finite",
    "state": "the model's own state is not finite",
    "evaluation": "evaluation fails",
    "stall": "the gradients underflow, so the update moves little or nothing",
}


def mend_text(words: str) -> str:
    """Its second line is code, which must not be wrapped."""
    sentence, *code = words.split("\n")
    return "\n    ".join([labelled("--mend", sentence), *code])


def cause_of(location: str | None, op: str | None, module: str | None) -> Cause:
    """One line that fails in several layers is one cause."""
    return location, op, re.sub(r"\b\d+\b", "*", module or "")


@dataclass(frozen=True)
class Finding:
    step: int  # the update, counted from 1 with the skipped ones
    stage: Stage
    diagnosis: Diagnosis
    samples: list[int | str] = field(default_factory=list)  # ids, or else places in the data set, or else in the batch
    rank: int | None = None
    mended: str | None = None

    @property
    def repeated(self) -> bool:
        return self.diagnosis.phase is not None

    @property
    def cause(self) -> Cause:
        return cause_of(self.diagnosis.location, self.diagnosis.op, self.diagnosis.module)

    def to_dict(self) -> dict[str, Any]:
        own = {"step": self.step, "stage": self.stage, "rank": self.rank}
        stored = {name: value for name, value in self.diagnosis.to_dict().items() if name != "ok"}
        return own | stored | {"rows": self.diagnosis.samples, "samples": self.samples, "mended": self.mended}

    @classmethod
    def from_dict(cls, stored: dict[str, Any], where: object) -> "Finding":
        diagnosis = Diagnosis.from_dict(stored | {"ok": False, "samples": stored["rows"]}, where)
        if stored["stage"] not in _HEADINGS or not isinstance(stored["step"], int):
            raise TypeError
        return cls(stored["step"], stored["stage"], diagnosis, stored["samples"], stored["rank"], stored["mended"])

    def __str__(self) -> str:
        where = f"step {self.step}" + ("" if self.rank is None else f", rank {self.rank}")
        what = _HEADINGS[self.stage] if self.repeated else f"a non-finite value reached the {self.diagnosis.spoilt}"
        diagnosis = (
            replace(self.diagnosis, cures=[]) if "\n" in (self.mended or "") else self.diagnosis
        )  # one line to paste
        report = diagnosis.report(f"nanbench, {where}, in {self.diagnosis.precision}: {what}.", self.samples)
        return f"{report}\n{mend_text(self.mended)}" if self.mended else report


def first_causes(findings: list[Finding]) -> list[Finding]:
    """A rank on which a failure did not repeat has only been handed it, if another rank has a cause by then."""
    kept: dict[Cause, Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.step, not finding.repeated)):
        if finding.repeated or not kept:
            kept.setdefault(finding.cause, finding)
    return list(kept.values())


@dataclass(frozen=True)
class Findings:
    findings: list[Finding] = field(default_factory=list)
    watched: bool = False  # whether any process was seen to train. If not, an empty list proves nothing
    notes: list[str] = field(default_factory=list)  # of what the watch could not follow

    @classmethod
    def read(cls, path: Path) -> "Findings":
        require_format(path, stored := read_json(path), FORMAT)
        try:
            findings = [Finding.from_dict(finding, path) for finding in stored["findings"]]
            return cls(findings, stored["watched"], stored["notes"])
        except (KeyError, TypeError):
            raise InputError(f"{path}: its findings are damaged.") from None

    def write(self, path: Path) -> None:
        findings = [finding.to_dict() for finding in self.findings]
        write_json(path, {"format": FORMAT, "findings": findings, "watched": self.watched, "notes": self.notes})

    def __str__(self) -> str:
        none = "No step failed." if self.watched else "No training was seen, so nothing is known."
        return "\n\n".join([*(map(str, self.findings) if self.findings else [none]), *self.notes])


class Ledger:
    """One process's way to the run's findings.json."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _locked(self) -> Iterator[Findings]:
        with self.path.with_name(".findings.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Findings.read(self.path)

    def read(self) -> Findings:
        with self._locked() as stored:
            return stored

    def add(self, finding: Finding) -> bool:
        """Whether it is a new cause."""
        with self._locked() as stored:
            merged = first_causes([*stored.findings, finding])
            replace(stored, findings=merged, watched=True).write(self.path)
        return finding in merged and finding.cause not in [other.cause for other in stored.findings]

    def note(self, text: str | None = None) -> bool:
        """That training was seen, or else this text. Returns whether that is news."""
        with self._locked() as stored:
            changed = (
                replace(stored, notes=list(dict.fromkeys([*stored.notes, text])))
                if text
                else replace(stored, watched=True)
            )
            if changed != stored:
                changed.write(self.path)
        return changed != stored
