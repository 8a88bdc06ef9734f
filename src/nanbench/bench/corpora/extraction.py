"""Unpacking an archive. Only plain files come out, and only inside the folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from nanbench.bench.corpora.fetching import require_space
from nanbench.errors import InputError


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Gives each entry but the folders: its name, size and contents. A link or a device has no contents."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as contents:
                        yield entry.filename, entry.file_size, contents
    else:
        with tarfile.open(archive, "r|gz") as tarred:
            for member in tarred:
                if not member.isdir():
                    yield member.name, member.size, tarred.extractfile(member) if member.isfile() else None


def extract(archive: Path, folder: Path) -> None:
    """`folder` appears only whole."""
    partial = folder.with_name(f".{folder.name}.extracting")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        for name, size, contents in _members(archive):
            inside = PurePosixPath(name.replace("\\", "/"))
            if contents is None or inside.is_absolute() or ".." in inside.parts:
                raise InputError(f'{archive}: refused, as its entry "{name}" is a link or leads out of the folder.')
            require_space(partial, size, f"unpacking {archive.name}")
            (partial / inside).parent.mkdir(parents=True, exist_ok=True)
            with (partial / inside).open("wb") as file:
                shutil.copyfileobj(contents, file)
        partial.replace(folder)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        archive.unlink()
        raise InputError(f"{archive}: damaged ({error}), and removed. The same command fetches it again.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
