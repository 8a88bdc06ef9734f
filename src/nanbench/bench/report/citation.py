"""How to cite a report."""

from collections.abc import Iterable

from nanbench import __version__
from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.records import Record

_SHORT_COMMIT = 7
BIBTEX = f"""@software{{nanbench,
  author  = {{{{The nanbench developers}}}},
  title   = {{nanbench: why speech models turn {{NaN}} in half precision, and what cures it}},
  year    = {{2026}},
  version = {{{__version__}}},
  note    = {{Protocol {PROTOCOL}}}
}}"""


def commits_of(runs: Iterable[Record]) -> list[str]:
    """Returns the commits at which these runs were trained, in short form."""
    return sorted({run.commit[:_SHORT_COMMIT] for run in runs if run.commit})
