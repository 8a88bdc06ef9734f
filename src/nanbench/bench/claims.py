"""Whose a run's folder is. A run writes only into its own, so it destroys neither another run nor the user's files."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.privacy import public
from nanbench.bench.records import RECORD_FILE, Record, Stored
from nanbench.errors import InputError
from nanbench.files import read_json, write_json

CLAIM_FILE = ".run.json"
_LIVE = (RECORD_FILE, "checkpoint-*.pt")  # a run that has ended, or one that can go on
_WRITTEN = (*_LIVE, "checkpoints/*.pt", "model.pt", "pretrained.pt", "incident/*", "samples/*", "transcripts/*")


class Claim(Stored):
    """It is written as a run begins.

    It stays on this machine, so unlike the record it keeps the paths in the settings.
    """

    format: int = 1
    key: str
    data: str
    code: str | None
    overrides: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def of(cls, spec: RunSpec, fingerprint: str) -> Self:
        config = spec.config.model_dump(mode="json")
        return cls(key=spec.key, data=fingerprint, code=spec.code, overrides=dict(spec.overrides), config=config)

    @classmethod
    def on(cls, folder: Path) -> Self | None:
        if (folder / CLAIM_FILE).exists():
            return cls.read(folder / CLAIM_FILE)
        if not (folder / RECORD_FILE).exists():
            return None
        run = Record.read(folder / RECORD_FILE)
        return cls(key=run.key, data=run.data.fingerprint, code=run.code, overrides=run.overrides, config=run.config)

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))


def local_record(path: Path) -> Record:
    """Reads a record with the paths that its settings had, if it still lies where it was trained."""
    record = Record.read(path)
    claim = Claim.on(path.parent) if path.name == RECORD_FILE else None
    own = claim.model_dump(include={"overrides", "config"}) if claim else {}
    if public(own) == record.model_dump(include=set(own)):
        return record.model_copy(update=own)
    return record


def work_in(folder: Path, patterns: tuple[str, ...] = _LIVE) -> Path | None:
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def _is_left_by(folder: Path, spec: RunSpec) -> bool:
    """Where the record was deleted to have the run again, its checkpoints still tell."""
    from nanbench.tensor_files import load

    with suppress(InputError):
        kept = work_in(folder, ("checkpoints/update-*.pt",))
        return bool(kept and load(kept).get("key") == spec.key)
    return False


def has_other_code(folder: Path, spec: RunSpec) -> bool:
    """Says whether the user's own files have changed since the work in this folder was done."""
    if spec.code is None or (work := work_in(folder)) is None:
        return False
    claim = Claim.on(folder)
    if claim and claim.code:
        return claim.code != spec.code
    # Without a digest only dates can tell. Such a run loaded no initial weights.
    return any(path.suffix != ".py" or path.stat().st_mtime > work.stat().st_mtime for path in spec.own_files)


def accept_code(folder: Path, spec: RunSpec) -> None:
    """The user says that the change makes no difference. So the run counts with those of the new code."""
    claim = Claim.on(folder) or Claim.of(spec, "")
    if (folder / RECORD_FILE).exists():
        write_json(folder / RECORD_FILE, read_json(folder / RECORD_FILE) | {"code": spec.code})
    claim.model_copy(update={"code": spec.code}).write(folder / CLAIM_FILE)


def require_own(folder: Path, spec: RunSpec, fingerprint: str, checkpoint: Path) -> None:
    work = work_in(folder, _WRITTEN)
    if work is None:
        return
    claim = Claim.on(folder)
    elsewhere = "Choose another --out, or move that folder away."
    if (folder / RECORD_FILE).exists():
        run = Record.read(folder / RECORD_FILE)
        if (run.key, run.data.fingerprint) != (spec.key, fingerprint):
            raise InputError(f"{folder}: holds a finished run with other settings or data. {elsewhere}")
    elif not checkpoint.exists():  # whose name stands for this run and its data
        if work_in(folder):
            raise InputError(f"{folder}: holds {work.name}, of a run with other settings or data. {elsewhere}")
        if not (claim.key == spec.key if claim else _is_left_by(folder, spec)):
            raise InputError(f"{folder}: holds {work.relative_to(folder)}, which is not of this run. {elsewhere}")
    if has_other_code(folder, spec):
        raise InputError(
            f"{folder}: is stale, as {' or '.join(map(str, spec.own_files))} has changed since it was trained. "
            f"{elsewhere} If the change makes no difference to the training, add --keep-stale."
        )
