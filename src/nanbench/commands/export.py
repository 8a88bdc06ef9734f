"""Pack nanbench and a prepared corpus for a machine that has only torch, torchaudio and NumPy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.locks import writing_to
from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a prepared corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--no-video", action="store_true", help="leave out the mouths, which are most of the bytes")


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.runtime.export import export

    corpus = Corpus(options.data)
    out = options.out
    others = [path for path in out.glob("*") if path.name != ".lock"]
    if (others and not (out / "lib/nanbench").is_dir()) or (out / "data").resolve() == options.data.resolve():
        raise InputError(f"{out}: holds files that an export could overwrite. Choose a new folder.")
    with writing_to(out):
        export(corpus, out, video=not options.no_video)
    print(f"Copy it there, and run: python {out.name} train RECIPE --data {out.name}/data --out DIR")
