"""A run's folder: whose it is, where its checkpoint lies, and what an earlier attempt left."""

import shutil
from dataclasses import replace
from pathlib import Path

from nanbench.bench.claims import CLAIM_FILE, Claim, require_own
from nanbench.bench.config.run_spec import RunSpec, digest
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.runtime.ranks import ALONE, Ranks
from nanbench.findings.diagnosis import INCIDENT_FILE

MODEL_FILE = "model.pt"


def find_checkpoint(spec: RunSpec, corpus: Corpus, out: Path) -> tuple[RunSpec, Path]:
    """A run that began under an earlier protocol goes on, and its record names that protocol."""
    specs = [replace(spec, protocol=protocol) for protocol in range(spec.protocol, 0, -1)]
    paths = [out / f"checkpoint-{digest([each.key, corpus.summary['fingerprint']])}.pt" for each in specs]
    return next((pair for pair in zip(specs, paths, strict=True) if pair[1].exists()), (spec, paths[0]))


def claim_folder(spec: RunSpec, corpus: Corpus, out: Path, ranks: Ranks = ALONE) -> Record | None:
    """Refuses a folder that is not this run's own. Returns the record if the run has ended already."""
    spec, checkpoint = find_checkpoint(spec, corpus, out)
    require_own(out, spec, corpus.summary["fingerprint"], checkpoint)
    if (out / RECORD_FILE).exists():
        return Record.read(out / RECORD_FILE)
    if ranks.leads:
        Claim.of(spec, corpus.summary["fingerprint"]).write(out / CLAIM_FILE)
    return None


def remove_earlier_results(out: Path) -> None:
    """Removes the results of an earlier attempt at this run, which on another machine may have ended otherwise."""
    if (out / "incident" / INCIDENT_FILE).exists():
        shutil.rmtree(out / "incident")
    patterns = [RECORD_FILE, MODEL_FILE]
    for split in SPLITS[1:]:
        patterns += [f"transcripts/{split}-*.txt", f"samples/{split}/*.wav"]
    for path in [path for pattern in patterns for path in out.glob(pattern)]:
        path.unlink()
    for folder in (*out.glob("samples/*/"), out / "samples", out / "transcripts"):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
