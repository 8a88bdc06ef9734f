"""Fetch parts of an open corpus, check them and unpack them."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.corpora.archives import find_archive
from nanbench.commands.shared import writing_to
from nanbench.errors import InputError
from nanbench.files import write_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="librispeech or grid")
    parser.add_argument("parts", nargs="+", metavar="PART", help="such as test-clean, or the speaker s1")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="each part goes in DIR/PART")
    parser.add_argument(
        "--mirror", metavar="URL", help="a folder on the web that has the archives under their own names"
    )
    parser.add_argument("--checksum", metavar="HEX", help="the SHA-256 or MD5 to expect, in place of the known one")


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.extraction import extract
    from nanbench.bench.corpora.fetching import Patience, fetch

    archives = {part: find_archive(options.corpus, part) for part in options.parts}
    if options.mirror and not re.match("https?://.", options.mirror):
        raise InputError(f"--mirror {options.mirror}: must start with http:// or https://.")
    if options.checksum and not re.fullmatch("([0-9a-fA-F]{32}){1,2}", options.checksum):
        raise InputError(f"--checksum {options.checksum}: must be 32 or 64 hexadecimal digits.")
    with writing_to(options.out):
        for part, archive in archives.items():
            url = f"{(options.mirror or archive.site).rstrip('/')}/{archive.name}"
            path, folder = options.out / f".{archive.name}", options.out / part
            if not folder.is_dir():
                if not path.exists():
                    fetch(url, path, options.checksum or archive.checksum, Patience())
                extract(path, folder)
            path.unlink(missing_ok=True)
            write_text(options.out / f"{part}.done", f"{archive.name}\n")
            print(f"{folder}: ready")
