"""Measure a published checkpoint in half precision: WER, headroom and fidelity, as published and mended."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.config.protocol import ATTENTIONS, PRECISIONS
from nanbench.bench.locks import writing_to
from nanbench.commands.shared import default_to_one_thread
from nanbench.errors import InputError
from nanbench.files import write_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="a prepared corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--utterances", type=int, metavar="N", help="only so many of the test split")
    parser.add_argument(
        "--clips", type=int, default=3, metavar="N", help="for the gradients, and so the mending; default: 3"
    )
    for name, choices in (("--precisions", PRECISIONS), ("--attention", ATTENTIONS)):
        parser.add_argument(name, nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--save-mended", type=Path, metavar="DIR", help="write it without the biases that do nothing")


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.measuring.checkpoint import MENDED_FILE
    from nanbench.bench.measuring.pretrained import Scope, measure

    if (options.utterances is not None and options.utterances < 1) or options.clips < 0:
        raise InputError("--utterances must be at least 1, and --clips at least 0.")
    mended = options.save_mended
    if mended and any(mended.glob("[!.]*")) and not (mended / MENDED_FILE).exists():
        raise InputError(f"{mended}: holds files that the mended checkpoint could overwrite. Choose a new folder.")
    corpus = Corpus(options.data)
    scope = Scope(options.utterances, options.clips, options.precisions, options.attention)
    default_to_one_thread()
    with writing_to(options.out):
        page = measure(options.model, corpus, scope, options.out / "pretrained.json", mended).page()
        write_text(options.out / "README.md", page)
    print(page, end="")
