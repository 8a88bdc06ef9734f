"""One part of an open corpus, from its archive on the web to a folder."""

import re
from pathlib import Path

from nanbench.bench.corpora.archives import Archive
from nanbench.bench.corpora.extraction import extract
from nanbench.bench.corpora.fetching import Patience, fetch
from nanbench.errors import InputError
from nanbench.files import write_text


def require_web_address(mirror: str | None) -> None:
    if mirror and not re.match("https?://.", mirror):
        raise InputError(f"--mirror {mirror}: must start with http:// or https://.")


def download(archive: Archive, folder: Path, mirror: str | None, checksum: str | None) -> None:
    """Fetches and unpacks the archive, unless the folder is there already."""
    url = f"{(mirror or archive.site).rstrip('/')}/{archive.name}"
    path = folder.with_name(f".{archive.name}")
    if not folder.is_dir():
        if not path.exists():
            fetch(url, path, checksum, Patience())
        extract(path, folder)
    path.unlink(missing_ok=True)
    write_text(folder.with_name(f"{folder.name}.done"), f"{archive.name}\n")
