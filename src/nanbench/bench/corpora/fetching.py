"""Downloading one file over a bad connection."""

import hashlib
import re
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from nanbench.bench.progress import progress
from nanbench.errors import InputError

_CHUNK = 2**16
_MOST_ATTEMPTS = 500  # even if each gets a little further
_LONGEST_WAIT = 600  # seconds
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Patience:
    """This says how long a download waits, and how often it tries again."""

    retries: int = 5  # in a row, without getting further
    timeout: float = 60
    first_pause: float = 1


class _BrokenOffError(Exception):
    """The connection ended before the file did."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait  # as the server asks


def _asked_wait(response: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0


def require_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(f"{folder}: {purpose} needs {needed / 1e9:.1f} GB, but only {free / 1e9:.1f} GB are free.")


def fetch(url: str, path: Path, checksum: str | None, patience: Patience) -> None:
    """`path` appears only whole and checked. What has arrived waits in a hidden file for the next try."""
    partial = path.with_name(f".{path.name}.partial")
    for _ in range(2):  # the first mismatch may come from a damaged part on disk
        _fetch_with_retries(url, partial, patience)
        if checksum is None or (found := _digest(partial, checksum)) == checksum.lower():
            partial.replace(path)
            return
        partial.unlink()
    raise InputError(
        f"{url}: the checksum is {found}, not {checksum}, twice over. The server has other bytes: try a mirror."
    )


def _digest(path: Path, like: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5" if len(like) == 32 else "sha256").hexdigest()


def _fetch_with_retries(url: str, partial: Path, patience: Patience) -> None:
    partial.touch()
    furthest = partial.stat().st_size
    failures = 0
    for _ in range(_MOST_ATTEMPTS):
        try:
            return _fetch_rest(url, partial, patience.timeout)
        except (requests.RequestException, _BrokenOffError) as error:
            reason, wait = (str(error), error.wait) if isinstance(error, _BrokenOffError) else (type(error).__name__, 0)
        size = partial.stat().st_size
        furthest, failures = (size, 0) if size > furthest else (furthest, failures + 1)
        if wait > _LONGEST_WAIT:
            reason += f"; the server asks for a pause of {wait / 60:.0f} minutes"
        if failures > patience.retries or wait > _LONGEST_WAIT:
            break
        print(f"{url}: {reason} at {size:,} bytes; trying again", file=sys.stderr)
        time.sleep(max(wait, min(60, patience.first_pause * 2 ** (failures - 1))))
    raise InputError(
        f"{url}: gave up ({reason}). The same command goes on from {size:,} bytes. "
        "Or name a mirror, or a `corpora` folder that holds the corpus."
    )


def _fetch_rest(url: str, partial: Path, timeout: float) -> None:
    have = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        status = response.status_code
        span = response.headers.get("Content-Range", "")
        if status == 416 and span == f"bytes */{have}":
            return
        resumed = re.fullmatch(rf"bytes {have}-\d+/(\d+)", span) if status == 206 else None
        if status in (206, 416) and not resumed:
            partial.write_bytes(b"")
            raise _BrokenOffError("the server sent another range")
        if status in _WORTH_RETRYING:
            raise _BrokenOffError(f"HTTP {status}", _asked_wait(response))
        if status not in (200, 206):
            raise InputError(
                f"{url}: the server answers {status} {response.reason}. Check the address, or name a mirror."
            )
        have = have if resumed else 0  # a server that ignores ranges sends it all again
        total = int(resumed[1] if resumed else response.headers.get("Content-Length", 0))
        require_space(partial.parent, 2 * total - have, "the archive with its contents")
        with (
            partial.open("ab" if resumed else "wb") as file,
            progress(url.rpartition("/")[2], total >> 20 or 1) as show,
        ):
            for chunk in response.iter_content(_CHUNK):
                have += file.write(chunk)
                if have >> 20 != (have - len(chunk)) >> 20:
                    show(have >> 20, "MB")
        if have < total:
            raise _BrokenOffError("cut off")
