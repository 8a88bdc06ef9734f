"""What becomes of a case: it is written down if it is new, and may stop the run."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanbench.diagnosis.exceptions import first_line
from nanbench.findings.finding import Finding, mend_text
from nanbench.findings.ledger import RECOVERY, Ledger
from nanbench.findings.page import PAGE_FILE, Curves, write_page
from nanbench.monitor.incidents import INCIDENTS, free_folder
from nanbench.monitor.inquiry import Case
from nanbench.monitor.launching import Options
from nanbench.monitor.mending import Mend
from nanbench.monitor.notices import finding_of
from nanbench.monitor.ranks import own_rank

_MOST_INCIDENTS = 3


def say(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


class Reporter:
    def __init__(self, options: Options) -> None:
        self.ledger, self._options = Ledger(Path(options.path)), options
        self.has_open_failure = self.is_ending = self._must_fail = False
        self.rank: int | None = None  # kept, as the process group is gone by the end
        self._told: set[object] = set()
        self._unsaid: list[Finding] = []
        self._board: Any = None
        self._written: dict[str, int] = {}

    def note(self, text: str) -> None:
        if self.ledger.note(text):
            say(f"nanbench: {text}")

    def saw_training(self) -> None:
        self.rank = own_rank()
        self.ledger.change(lambda stored: replace(stored, watched=True))

    def save_incident(self, step: int, case: Case) -> str | None:
        """Before a mend changes the model."""
        finding = finding_of(case, step)
        is_new = not any(replace(finding, was_mended=either).identity in self._told for either in (False, True))
        if not (case.incident and is_new and not (case.follows and self.has_open_failure)):
            return None
        if folder := free_folder(self.ledger.path.with_name(INCIDENTS), step, _MOST_INCIDENTS):
            try:
                case.incident.save(
                    folder, {"step": step, "spoilt": finding.diagnosis.spoilt, "rank": finding.rank}, finding.diagnosis
                )
            except Exception as error:
                self.note(f"the failing step could not be saved ({first_line(error)}).")
            else:
                return f"{INCIDENTS}/{folder.name}"
        return None

    def report(self, step: int, case: Case, mend: Mend | None = None, incident: str | None = None) -> None:
        finding = replace(finding_of(case, step), incident=incident)
        finding = replace(finding, mended=mend.words, was_mended=mend.done) if mend else finding
        is_failure = case.kind == "nonfinite" or case.stage == "stall"
        if is_failure and self.has_open_failure and (case.follows or not finding.has_cause):
            return
        is_new = finding.identity not in self._told and self.ledger.add(finding)
        self._told.update([finding.identity] if finding.has_cause else [])
        if finding.rank is not None and not finding.has_cause:
            self._unsaid += [finding] * is_new  # another rank may yet give its cause
            return
        if is_new:
            say(finding)
        elif mend and mend.done:
            say(f"nanbench, step {step}: the same cause again.\n{mend_text(mend.words)}")
        if is_failure and not finding.was_mended:
            self.fail(step, has_cause=finding.has_cause)

    def fail(self, step: int, *, has_cause: bool = True) -> None:
        self.has_open_failure |= has_cause
        self._must_fail = self._options.stop
        if self._options.stop and not self.is_ending:
            self._must_fail = False
            raise SystemExit(f"nanbench: stopped at step {step}, as --stop asks. See {self.ledger.path}.")

    def draw(self, curves: Curves) -> None:
        name = PAGE_FILE if not self.rank else f"rank{self.rank}-{PAGE_FILE}"
        write_page(self.ledger.path.with_name(name), self.ledger.read(), curves)
        self.log(curves)

    def log(self, curves: Mapping[str, list[tuple[int, float]]] | Curves) -> None:
        """To TensorBoard, the points that it does not have yet."""
        if not self._options.tensorboard or self.rank:
            return
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            self.note('--tensorboard writes nothing, as the package "tensorboard" is not installed.')
            return
        board = self._board = self._board or SummaryWriter(self._options.tensorboard)
        for name, points in curves.items():
            for step, value in (
                point for point in points if point[0] > self._written.get(name, 0) and math.isfinite(point[1])
            ):
                board.add_scalar(f"nanbench/{name}", value, step)
                self._written[name] = step
        board.flush()

    def finish(self, recovered: bool | None) -> None:
        stored = self.ledger.read()
        for finding in (each for each in self._unsaid if each in stored.findings):
            say(finding)
        if recovered is not None:
            before, after = self.ledger.change(
                lambda old: replace(old, recovered=recovered and old.recovered is not False)
            )
            if before.recovered != after.recovered:
                say(f"nanbench: {RECOVERY[recovered]}")

    def exit_if_it_must_fail(self) -> None:
        """A failure that was found only at exit is past the reach of SystemExit."""
        if self._must_fail:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(1)
