"""Score a published CTC checkpoint in each precision, and measure each layer's headroom."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.commands.shared import default_to_one_thread, writing_to
from nanbench.errors import InputError
from nanbench.files import write_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="a prepared corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--utterances", type=int, metavar="N", help="only so many of the test split")


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.measuring.pretrained import measure
    from nanbench.bench.report.pretrained import Pretrained

    if options.utterances is not None and options.utterances < 1:
        raise InputError("--utterances must be at least 1.")
    corpus, path = Corpus(options.data), options.out / "pretrained.json"
    default_to_one_thread()
    with writing_to(options.out):
        measure(options.model, corpus, options.utterances, path)
        write_text(options.out / "README.md", page := Pretrained.read(path).page())
    print(page, end="")
