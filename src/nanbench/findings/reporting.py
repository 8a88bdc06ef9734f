"""The command's outlet: findings go to findings.json, to the console and to the page, and may stop the run."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanbench.findings.diagnosis import labelled
from nanbench.findings.finding import Finding, mend_text
from nanbench.findings.ledger import RECOVERY, Ledger, Tally
from nanbench.findings.page import PAGE_FILE, Curves, write_page


def say(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


class Reporter:
    """Each process of a run has one, and they all write to one findings.json."""

    def __init__(self, path: Path, *, stops: bool) -> None:
        self._ledger = Ledger(path)
        self._stops = stops
        self._must_fail = False
        self._rank: int | None = None  # kept, as the process group is gone by the end
        self._unsaid: list[Finding] = []

    def note(self, text: str) -> None:
        if self._ledger.note(text):
            say(f"nanbench: {text}")

    def saw_training(self, rank: int | None) -> None:
        self._rank = rank
        self._ledger.change(lambda stored: replace(stored, watched=True))

    def tell(self, finding: Finding) -> None:
        is_news = self._ledger.add(finding)
        if finding.rank is not None and not finding.has_cause:  # another rank may yet give its cause
            self._unsaid += [finding] if is_news else []
        elif is_news:
            self._say_news(finding)
        elif finding.was_mended and finding.is_failure:
            say(f"nanbench, step {finding.step}: the same cause again.\n{mend_text(finding.mended or '')}")

    def _say_news(self, finding: Finding) -> None:
        """The verdict comes first. A later finding that it accounts for gets one line, unless it was mended."""
        stored = self._ledger.read()
        verdict = stored.verdict
        place = stored.findings.index(finding) if finding in stored.findings else None
        if verdict and place == verdict.findings[0]:
            say(verdict)
        if verdict and place in verdict.findings[1:] and not finding.mended and finding.kind != "growth":
            where = finding.diagnosis.location or "an unknown line"
            say(f"nanbench, step {finding.step}: {finding.heading} at {where}, from the same cause.")
            say(labelled("remedy", next(iter(finding.diagnosis.remedies), f"see {self._ledger.path}")))
        else:
            say(finding)

    def withdraw(self, finding: Finding, reason: str) -> None:
        """Another finding may give the verdict now."""
        if not self._ledger.remove(finding):
            return
        self.note(reason)
        verdict = self._ledger.read().verdict
        if verdict:
            say(verdict)

    def describe(self, course: list[str]) -> None:
        self._ledger.change(lambda stored: replace(stored, course=course or stored.course))

    def tell_mend(self, finding: Finding, step: int) -> None:
        """Adds what --mend has done since about a warning that was told."""
        self._ledger.add(finding)
        where = finding.diagnosis.module or "the top level"
        say(f"nanbench, step {step}: the scores in {where} are heading for an overflow.")
        say(mend_text(finding.mended or ""))

    def tally(self, changes: Sequence[Tally]) -> None:
        self._ledger.change(lambda stored: stored.with_changes(changes))

    def fail(self, step: int, *, is_ending: bool) -> None:
        """A failure was not mended."""
        if self._stops and not is_ending:
            raise SystemExit(f"nanbench: stopped at step {step}, as --stop asks. See {self._ledger.path}.")
        self._must_fail = self._stops

    def draw(self, curves: Curves) -> None:
        name = f"rank{self._rank}-{PAGE_FILE}" if self._rank else PAGE_FILE
        write_page(self._ledger.path.with_name(name), self._ledger.read(), curves)

    def finish(self, recovered: bool | None, unchecked: str | None) -> None:
        """`unchecked` is a note for a run that has no finding."""
        stored = self._ledger.read()
        for finding in (each for each in self._unsaid if each in stored.findings):
            self._say_news(finding)
        if unchecked and not stored.findings:
            self.note(unchecked)
        if recovered is not None:
            before, after = self._ledger.change(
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
