"""What has changed behind finished jobs. Redoing them may cost weeks, so the user is told, and chooses."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from nanbench.bench.config.recipes import find_recipe
from nanbench.bench.corpora.catalogue import GENERATED, list_corpus
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError
from nanbench.files import read_json


def _has_changed(kind: str, source: str, summary: Path) -> bool:
    from nanbench.bench.corpora.prepare import source_state
    from nanbench.bench.corpora.shards import file_states, files_of

    try:
        stored, listing = read_json(summary), list_corpus(kind, source)
    except InputError:
        return True
    if "source" in stored:
        return bool(stored["source"] != source_state(listing))
    # Without that digest, only counts and dates can tell.
    count = len({clip.id for clip in listing.clips}) + len(listing.skipped)
    states = file_states([source, *listing.containers, *(path for clip in listing.clips for path in files_of(clip))])
    is_newer = any(date > summary.stat().st_mtime_ns for _, date in states)
    return is_newer or count != stored["utterances"] + len(stored["skipped"])


def warnings(plan: Plan) -> Iterator[str]:
    for name, job in plan.prepare.items():
        (kind, source), summary = job.arguments[:2], Path(plan.out, "data", name, "summary.json")
        is_on_disk = kind not in (*GENERATED, "hub") and Path(source).exists()
        if is_on_disk and summary.exists() and _has_changed(kind, source, summary):
            yield (
                f"{source} has changed since it was prepared, so the results on {name} are STALE. To prepare it and "
                f"train its cells again, add --forcerun {shlex.quote(str(summary))}. To keep both, choose another out."
            )
    for name, code in plan.own_code.items():
        record = Path(plan.out, "cells", name, "record.json")
        path = find_recipe(code[0])[0].parent / code[1]
        if record.exists() and record.stat().st_mtime_ns < path.stat().st_mtime_ns:
            yield f"{path} has changed since {record} was trained, so that is STALE. Delete it to train it again."
