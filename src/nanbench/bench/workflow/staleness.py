"""What has changed behind finished jobs. Redoing them may cost weeks, so the workflow stops, and the user chooses."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanbench.bench.claims import Claim, accept_code, has_other_code, work_in
from nanbench.bench.corpora.catalogue import GENERATED
from nanbench.bench.corpora.selection import Selection
from nanbench.bench.locks import writing_to
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError
from nanbench.files import read_json, read_text, write_text

_ACCEPTED = ".source"  # a later state of the source's dates that is known to change nothing


@dataclass(frozen=True)
class Stale:
    """These are the corpora and the runs that are out of date, and why."""

    corpora: dict[str, str]  # by name, what has changed
    runs: dict[str, str]

    @property
    def causes(self) -> str:
        return " ".join(dict.fromkeys([*self.corpora.values(), *self.runs.values()]))


def _has_changed(selection: Selection, summary: Path) -> bool:
    from nanbench.bench.corpora.changes import source_content, source_state
    from nanbench.bench.corpora.shards import file_states, files_of

    try:
        stored = read_json(summary)
        listing = selection.listing()
    except InputError:
        return True
    state = source_state(listing)
    accepted = summary.with_name(_ACCEPTED)
    if stored.get("source") == state or (accepted.exists() and read_text(accepted) == stored["fingerprint"] + state):
        return False
    if "content" in stored and stored["content"] == source_content(listing):
        _accept_source(selection, summary)  # so that the files are read only once
        return False
    if "source" in stored:
        return True
    # Without a digest, only counts and dates can tell.
    count = len({clip.id for clip in listing.clips}) + len(listing.skipped)
    states = file_states(
        [selection.source, *listing.containers, *(path for clip in listing.clips for path in files_of(clip))]
    )
    is_newer = any(date > summary.stat().st_mtime_ns for _, date in states)
    return is_newer or count != stored["utterances"] + len(stored["skipped"])


def _accept_source(selection: Selection, summary: Path) -> None:
    from nanbench.bench.corpora.changes import source_state

    write_text(summary.with_name(_ACCEPTED), read_json(summary)["fingerprint"] + source_state(selection.listing()))


def _summary(plan: Plan, corpus: str) -> Path:
    return Path(plan.out, "data", corpus, "summary.json")


def _is_changed_on_disk(selection: Selection, summary: Path) -> bool:
    is_on_disk = selection.kind not in (*GENERATED, "hub") and Path(selection.source or "").exists()
    return is_on_disk and summary.exists() and _has_changed(selection, summary)


def _stale_runs(plan: Plan, corpora: dict[str, str]) -> Iterator[tuple[str, str]]:
    paths = {name: _summary(plan, name) for name in plan.corpora.prepare}
    summaries = {name: read_json(path) for name, path in paths.items() if path.exists()}
    for name, spec in plan.training.specs.items():
        folder = Path(plan.out, "cells", name)
        data = plan.training.data[name]
        if not (folder.exists() and work_in(folder)):
            continue
        if data in corpora:
            yield name, corpora[data]
        elif data in summaries and _has_other_data(folder, summaries[data]):
            yield name, f"{paths[data].parent} was prepared again, and now holds other data."
        elif has_other_code(folder, spec):
            yield name, f"{' or '.join(map(str, spec.own_files))} has changed."


def _has_other_data(folder: Path, summary: dict[str, Any]) -> bool:
    claim = Claim.on(folder)
    return bool(claim and claim.data and claim.data not in (summary["fingerprint"], summary.get("sound")))


def find_stale(plan: Plan) -> Stale:
    corpora = {
        name: f"{selection.source} has changed since it was prepared."
        for name, selection in plan.corpora.selections.items()
        if _is_changed_on_disk(selection, _summary(plan, name))
    }
    return Stale(corpora, dict(_stale_runs(plan, corpora)))


def _set_aside(plan: Plan, stale: Stale) -> Path:
    out = Path(plan.out)
    jobs = plan.training
    labelled = [Path(path).parent for name in stale.runs for path in jobs.train[name].inputs if path.endswith(".pt")]
    labelled += [out / "targets" / name for name in jobs.targets if jobs.data[name] in stale.corpora]
    folders = [*labelled, *(out / "cells" / name for name in stale.runs)]
    # A live job would go on writing to its path, and its record of the old code would then pass for a fresh one.
    for folder in filter(Path.exists, folders):
        with writing_to(folder, wait=False):
            pass
    aside = out / "stale" / time.strftime("%Y-%m-%d-%H%M%S")
    for folder in filter(Path.exists, folders):
        with writing_to(folder, wait=False):
            _move(folder, aside / folder.relative_to(out))
    # A corpus goes last, so that after a kill the rest is still found stale.
    for summary in (_summary(plan, name) for name in stale.corpora):
        _move(summary, aside / summary.relative_to(out))
    return aside


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def _keep(plan: Plan, stale: Stale) -> None:
    for name in stale.corpora:
        _accept_source(plan.corpora.selections[name], _summary(plan, name))
    for name in stale.runs:
        folder = Path(plan.out, "cells", name)
        if has_other_code(folder, plan.training.specs[name]):
            with writing_to(folder, wait=False):
                accept_code(folder, plan.training.specs[name])
    left = find_stale(plan)
    if left.causes:
        raise InputError(f"{left.causes} Runs on the earlier data cannot be kept. Use stale=redo, or another out.")


def settle(plan: Plan, *, is_forced: bool = False, is_dry_run: bool = False) -> None:
    """Does with stale work what the user chose. `is_forced` is Snakemake's own way to ask for it again."""
    stale = find_stale(plan)
    if not stale.causes:
        return
    choice = plan.options.stale
    if not choice and (is_forced or not stale.runs):
        choice = "redo"
    problem = f"{stale.causes} So {len(stale.runs)} run(s) in {plan.out} are STALE."
    if choice is None:
        raise InputError(
            f"{problem} Nothing was changed. Undo the change, or add one of these to --config:\n"
            f"  stale=redo   move those runs to {plan.out}/stale, and train them again\n"
            "  stale=keep   go on with them, because the change makes no difference\n"
            "  out=DIR      start again in another folder"
        )
    if is_dry_run:
        print(f"nanbench: {problem} A dry run leaves them, and does not list their jobs.", file=sys.stderr)
    elif choice == "keep":
        _keep(plan, stale)
    else:
        print(f"nanbench: {stale.causes} The stale work is now in {_set_aside(plan, stale)}.", file=sys.stderr)
