"""Print the published verdicts: what failed, and what fixed it."""

from argparse import ArgumentParser, Namespace

from nanbench.files import read_text


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(options: Namespace) -> None:
    from nanbench.bench.home import HOME

    print(read_text(HOME / "results" / "verdicts.txt"), end="")
