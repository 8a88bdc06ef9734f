"""Write the tables from records, as Markdown, CSV and LaTeX."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.errors import InputError
from nanbench.files import read_lines


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "records", nargs="+", type=Path, metavar="RECORDS", help="files or folders; - reads a list from stdin"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--quiet", action="store_true", help="do not print the summary")


def run(options: Namespace) -> None:
    from nanbench.bench.analysis.reading import Measured
    from nanbench.bench.report.chapters import Report
    from nanbench.bench.report.writing import write_report

    places = [place for place in options.records if place != Path("-")]
    if places != options.records:  # thousands of paths do not fit a command line
        places += [Path(line) for _, line in read_lines(Path("/dev/stdin"))]
    measured = Measured.read(places)
    if not (measured.records or measured.speeds):
        raise InputError(f"{', '.join(map(str, places))}: no records here. `nanbench train` writes them.")
    summary = write_report(Report.of(measured), options.out)
    if not options.quiet:
        print(summary, end="")
