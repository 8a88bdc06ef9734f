"""findings.json: one finding for each cause, the first cause first. Every process of a run merges its own into it."""

import fcntl
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nanbench.errors import InputError
from nanbench.files import read_json, require_format, write_json
from nanbench.findings.finding import Finding
from nanbench.findings.verdict import Verdict, verdict_on

FINDINGS_FILE = "findings.json"
FORMAT = 1
RECOVERY = {
    True: "After the mend, the loss came back to its level before the trouble.",
    False: "After the mend, the loss did NOT come back to its level before the trouble.",
}


def first_causes(findings: list[Finding]) -> list[Finding]:
    """A rank that found no cause has only been handed the failure, if another rank has an open cause by then."""
    kept: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda each: (each.step, not each.has_cause, each.diagnosis.spoilt != "loss")):
        failures = (other for other in kept.values() if other.kind == "nonfinite")
        if finding.has_cause or not any(other.step == finding.step or not other.was_mended for other in failures):
            known = kept.setdefault(finding.identity, finding)
            if finding.mended and not (known.is_failure or known.was_mended):  # a warning is mended after it is told
                kept[finding.identity] = finding
    return list(kept.values())


@dataclass(frozen=True)
class Tally:
    """These are all the writes of one kind that --mend has made on one rank."""

    action: str
    target: str | None
    remedy: dict[str, Any] | None
    rank: int | None
    first_step: int
    last_step: int
    updates: int

    @property
    def identity(self) -> str:
        return repr((self.action, self.target, self.remedy, self.rank, self.first_step))


@dataclass(frozen=True)
class Findings:
    """This is all that the watch has to say of one run."""

    findings: list[Finding] = field(default_factory=list)
    watched: bool = False  # whether any process was seen to train. If not, an empty list proves nothing
    notes: list[str] = field(default_factory=list)  # of what the watch could not check
    recovered: bool | None = None  # after a mend
    changes: list[Tally] = field(default_factory=list)
    course: list[str] = field(default_factory=list)  # of the loss and its scale, where that is evidence

    @property
    def verdict(self) -> Verdict | None:
        return verdict_on(self.findings, self.course)

    def with_finding(self, finding: Finding) -> "Findings":
        """One model's divergence never replaces another's, because it may be withdrawn."""
        if finding.kind == "diverged" and any(other.identity == finding.identity for other in self.findings):
            return self
        return replace(self, findings=first_causes([*self.findings, finding]), watched=True)

    def with_changes(self, changes: Sequence[Tally]) -> "Findings":
        return replace(self, changes=list({each.identity: each for each in (*self.changes, *changes)}.values()))

    @classmethod
    def read(cls, path: Path) -> "Findings":
        stored = read_json(path)
        require_format(path, stored, FORMAT)
        try:
            findings = [Finding.from_dict(finding, path) for finding in stored["findings"]]
            changes = [Tally(**each) for each in stored.get("changes", [])]
            return cls(
                findings, stored["watched"], stored["notes"], stored.get("recovered"), changes, stored.get("course", [])
            )
        except (KeyError, TypeError):
            raise InputError(f"{path}: its findings are damaged.") from None

    def write(self, path: Path) -> None:
        findings = [each.to_dict() for each in self.findings]
        changes = list(map(asdict, self.changes))
        verdict = self.verdict and asdict(self.verdict)
        write_json(path, {"format": FORMAT, "verdict": verdict, **vars(self), "findings": findings, "changes": changes})

    @property
    def remarks(self) -> list[str]:
        """These are the sentences that belong to no one finding."""
        sentences = list(self.notes)
        if not self.findings:
            sentences.insert(0, "No step failed." if self.watched else "No training was seen, so nothing is known.")
        if self.recovered is not None:
            sentences.append(RECOVERY[self.recovered])
        return sentences

    def __str__(self) -> str:
        parts = [self.verdict, *self.findings, *self.remarks]
        return "\n\n".join(str(part) for part in parts if part)


class Ledger:
    """This is one process's way to the run's findings.json."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def change(self, change: Callable[[Findings], Findings]) -> tuple[Findings, Findings]:
        """Returns them as they were, and as they are."""
        with self.path.with_name(".findings.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = Findings.read(self.path)
            after = change(before)
            if after != before:
                after.write(self.path)
        return before, after

    def read(self) -> Findings:
        return self.change(lambda stored: stored)[0]

    def add(self, finding: Finding) -> bool:
        """Returns whether it is news."""
        before, after = self.change(lambda old: old.with_finding(finding))
        return finding in after.findings and all(finding.identity != other.identity for other in before.findings)

    def remove(self, finding: Finding) -> bool:
        """Returns whether it was there."""
        before, after = self.change(
            lambda old: replace(old, findings=[each for each in old.findings if each != finding])
        )
        return before != after

    def note(self, text: str) -> bool:
        """Returns whether it is news."""
        before, after = self.change(lambda old: replace(old, notes=list(dict.fromkeys([*old.notes, text]))))
        return before != after
