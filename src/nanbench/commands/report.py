"""Write the tables from records, as Markdown, CSV and LaTeX."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("records", nargs="+", type=Path, metavar="RECORDS", help="record files, or folders of them")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--quiet", action="store_true", help="do not print the summary")


def run(options: Namespace) -> None:
    from nanbench.report.reading import read_records
    from nanbench.report.writing import write_report

    summary = write_report(read_records(options.records), options.out)
    if not options.quiet:
        print(summary, end="")
