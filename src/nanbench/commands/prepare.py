"""Check a corpus and convert it to the prepared format."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.bench.corpora.catalogue import CORPORA
from nanbench.bench.corpora.selection import Selection
from nanbench.bench.locks import writing_to
from nanbench.commands.shared import usable_cores
from nanbench.errors import InputError

_LISTED = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help=", ".join(CORPORA))
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="where it is; it is only read")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--name", help="what records and tables call it; default: CORPUS")
    parser.add_argument("--clips", type=Path, metavar="FILE", help="take only these: an id and a split on each line")
    parser.add_argument("--no-video", action="store_true", help="leave out the mouths, which take most of the time")
    parser.add_argument("--jobs", type=int, default=usable_cores(), metavar="N", help="default: all cores")
    parser.add_argument(
        "--max-lost", type=float, default=20, metavar="PERCENT", help="stop if more clips are unusable; default: 20"
    )


def run(options: Namespace) -> None:
    from nanbench.bench.corpora.prepare import prepare

    if options.jobs < 1 or not 0 <= options.max_lost <= 100:
        raise InputError("--jobs must be at least 1, and --max-lost from 0 to 100.")
    if options.source and options.out.resolve() == Path(options.source).resolve():
        raise InputError(f"{options.out}: --out must not be the corpus's own folder, which is only ever read.")
    listing = Selection(options.corpus, options.source, options.clips, video=not options.no_video).listing()
    with writing_to(options.out):
        name = options.name or options.corpus
        summary = prepare(name, listing, options.out, jobs=options.jobs, max_lost=options.max_lost)
    splits = ", ".join(f"{split['utterances']} {name}" for name, split in summary["splits"].items())
    print(f"{options.out}: {summary['utterances']} utterances ({splits}), {summary['seconds'] / 60:.1f} minutes")
    for key, title in (("skipped", "left out"), ("flagged", "kept, but a known cause of NaN")):
        for entry in summary[key][:_LISTED]:
            print(f"  {title}: {entry['file']}: {entry['reason']}".encode(errors="backslashreplace").decode())
        if len(summary[key]) > _LISTED:
            print(f'  and {len(summary[key]) - _LISTED} more, under "{key}" in {options.out / "summary.json"}')
    if summary["video"]:
        print(f"Look at the mouth crops in {options.out / 'contact-sheet.png'}")
