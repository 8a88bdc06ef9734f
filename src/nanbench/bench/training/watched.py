"""Training a cell under `nanbench watch --mend`, which knows no more of it than of anyone's script."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanbench.bench.records import Told
from nanbench.bench.training.update import Updater
from nanbench.findings.ledger import FINDINGS_FILE, Findings
from nanbench.monitor.hooks import Hooks
from nanbench.monitor.launching import Options

WATCH_FOLDER = "watch"


@contextmanager
def mended_by_watch(out: Path, updater: Updater) -> Iterator[list[Told]]:
    """The list has the findings once the block has ended."""
    Findings().write(path := out / WATCH_FOLDER / FINDINGS_FILE)
    hooks, told = Hooks(Options(str(path), mend=True)).install(), list[Told]()
    with hooks.stack:
        hooks.know(updater.optimiser)
        yield told
        hooks.finish()
    for each in Findings.read(path).findings:
        told.append(Told(step=each.step, kind=each.kind, module=each.diagnosis.module, was_mended=each.was_mended))
