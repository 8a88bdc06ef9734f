"""A fork: a run that goes on from another's checkpoint, with another variant or precision."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanbench.bench.claims import has_other_code, local_record
from nanbench.bench.config.forking import fork_at, require_same_weights
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.targets import TARGETS_FILE
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.training.kept import SavedCheckpoints
from nanbench.errors import InputError
from nanbench.tensor_files import load


@dataclass(frozen=True)
class Origin:
    """This is the folder of a run that has ended, and its record."""

    folder: Path
    record: Record

    @classmethod
    def read(cls, path: Path) -> "Origin":
        folder = path.parent if path.name == RECORD_FILE else path
        if not (folder / RECORD_FILE).is_file():
            raise InputError(f"{folder}: no {RECORD_FILE} here. A fork's parent is the --out of a run that has ended.")
        return cls(folder, local_record(folder / RECORD_FILE))

    def require_recipe(self, recipe: str) -> None:
        if recipe != self.record.recipe:
            raise InputError(f"{self.folder}: its recipe is {self.record.recipe}, so {recipe} cannot fork from it.")

    def targets_for(self, spec: RunSpec) -> Path | None:
        """Returns the parent's own targets if they serve, so that no teacher is trained twice."""
        path = self.folder / "targets" / TARGETS_FILE
        if path.exists() and load(path)["key"] == spec.targets_key:
            return path.parent
        return None

    def inherited(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in self.record.overrides.items() if key != "stop_at"} | dict(overrides)

    def fork(self, spec: RunSpec, update: int | None = None) -> RunSpec:
        """Returns `spec`, started from this run. Without `update`, it starts shortly before the failure or the end."""
        require_same_weights(spec, self.record, self.folder)
        planned = fork_at(spec, self.record)
        kept = SavedCheckpoints(self.folder).updates()
        assert planned.parent
        if update is None:
            update = max((each for each in kept if each <= planned.parent.update), default=min(kept, default=0))
        if update not in kept:
            has = f"those of updates {', '.join(map(str, kept))}" if kept else "none; train it again"
            raise InputError(f"{self.folder}: has no checkpoint of update {update}. It keeps {has}.")
        if update >= planned.config.last_update:
            raise InputError(f"{self.folder}: a fork from update {update} has nothing left to do. Raise --updates.")
        return replace(planned, parent=planned.parent.model_copy(update={"update": update}))

    def state(self, spec: RunSpec, corpus: Corpus) -> dict[str, Any]:
        assert spec.parent
        if self.record.key != spec.parent.key:
            raise InputError(f"{self.folder}: holds the run {self.record.key}, not the parent, {spec.parent.key}.")
        if self.record.data.fingerprint != corpus.summary["fingerprint"]:
            raise InputError(f"{self.folder}: was trained on other data than {corpus.folder}, so it cannot be forked.")
        if spec.config.remedy == self.record.config.get("remedy") and has_other_code(self.folder, spec):
            raise InputError(f"{self.folder}: is stale, as its code has changed since. Train the parent again.")
        path = SavedCheckpoints(self.folder).path(spec.parent.update)
        state = load(path)
        if (state.get("key"), state.get("data")) != (self.record.key, self.record.data.fingerprint):
            raise InputError(f"{path}: is of another run than the record beside it. Train the parent again.")
        return state
