"""Fetch parts of an open corpus, check them and unpack them."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.corpora.archives import find_archive
from nanbench.bench.locks import writing_to
from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="librispeech or grid")
    parser.add_argument("parts", nargs="+", metavar="PART", help="such as test-clean, or the speaker s1")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="each part goes in DIR/PART")
    parser.add_argument(
        "--mirror", metavar="URL", help="a folder on the web that has the archives under their own names"
    )
    parser.add_argument("--checksum", metavar="HEX", help="the SHA-256 or MD5 to expect, in place of the known one")


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.downloading import download, require_web_address

    archives = {part: find_archive(options.corpus, part) for part in options.parts}
    require_web_address(options.mirror)
    if options.checksum and not re.fullmatch("([0-9a-fA-F]{32}){1,2}", options.checksum):
        raise InputError(f"--checksum {options.checksum}: must be 32 or 64 hexadecimal digits.")
    with writing_to(options.out):
        for part, archive in archives.items():
            download(archive, options.out / part, options.mirror, options.checksum or archive.checksum)
            print(f"{options.out / part}: ready")
