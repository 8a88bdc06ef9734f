"""Training a run under `nanbench watch --mend`, which knows no more of it than of anyone's script."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanbench.bench.records import Told
from nanbench.findings.ledger import Findings
from nanbench.monitor.starting import watch

WATCH_FOLDER = "watch"


@contextmanager
def mended_by_watch(out: Path) -> Iterator[list[Told]]:
    """The list has the findings once the block has ended."""
    told: list[Told] = []
    with watch(out / WATCH_FOLDER, mend=True) as running:
        yield told
    for each in Findings.read(running.path).findings:
        told.append(Told(step=each.step, kind=each.kind, module=each.diagnosis.module, was_mended=each.was_mended))
