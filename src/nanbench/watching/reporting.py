"""What becomes of a case: it is mended if that was asked for, written down if it is new, and may stop the run."""

import sys
from pathlib import Path

import torch
from torch import nn

from nanbench.precision.wrappers import is_distributed
from nanbench.watching.findings import Cause, Finding, Ledger, mend_text
from nanbench.watching.inquiry import Case
from nanbench.watching.mending import Mend, Mender
from nanbench.watching.tape import Node

_ALONE = Mend(False, "Nothing was altered: the other ranks have not failed with this one, and cannot change with it.")


def _say(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


class Reporter:
    def __init__(self, path: Path, *, mend: bool, stop: bool) -> None:
        self.ledger, self._mender, self._stop = Ledger(path), Mender() if mend else None, stop
        self.causes: set[Cause] = set()
        self.has_unmended_cause = False
        self._unsaid: list[Finding] = []

    @property
    def is_mending(self) -> bool:
        return self._mender is not None and not self._mender.has_given_up

    def only_report(self) -> None:
        """The run is ending by itself, so there is nothing to stop or mend."""
        self._stop, self._mender = False, None

    def note(self, text: str) -> None:
        if self.ledger.note(text):
            _say(f"nanbench: {text}")

    def conclude(
        self, step: int, case: Case | None, model: nn.Module | None, calls: list[Node], *, shared: bool
    ) -> bool:
        """Returns whether it was mended. A failure is `shared` if every rank has come here with it."""
        if case and self.causes and (case.follows or case.diagnosis.phase is None):
            case = None
        mend = None
        if self._mender and self.is_mending and (shared or case):
            is_alone = is_distributed() and not shared
            mend = (
                _ALONE if is_alone else self._mender.mend(case, model or nn.Identity(), calls, with_other_ranks=shared)
            )
            self.has_unmended_cause |= not (mend.done or shared)
        if case:
            self._report(step, case, mend)
        return bool(mend and mend.done)

    def _report(self, step: int, case: Case, mend: Mend | None) -> None:
        rank = torch.distributed.get_rank() if is_distributed() else None
        finding = Finding(step, case.stage, case.diagnosis, list(case.samples), rank, mend.words if mend else None)
        is_new = finding.cause not in self.causes and self.ledger.add(finding)
        self.causes.update([finding.cause] if finding.repeated else [])
        if rank is not None and not finding.repeated:
            self._unsaid += [finding] * is_new  # another rank may yet give its cause
            return
        if is_new:
            _say(finding)
        elif mend and (mend.done or not self.is_mending):
            _say(f"nanbench, step {step}: the same cause again.\n{mend_text(mend.words)}")
        if self._stop and not (mend and mend.done):
            raise SystemExit(f"nanbench: stopped at step {step}, as --stop asks. See {self.ledger.path}.")

    def finish(self) -> None:
        for finding in self._unsaid:
            if finding in self.ledger.read().findings:
                _say(finding)
