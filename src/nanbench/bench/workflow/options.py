"""The keys of Snakemake's `--config`."""

from typing import Literal

from nanbench.bench.config.settings import Settings


class Options(Settings):
    """These say which suite is run, from what data, and where to."""

    suite: str = "quick"
    corpora: str | None = None
    out: str = "out"
    download: bool = False
    mirror: str | None = None
    published: str = "any"
    remedy: str | None = None  # trains only this variant, on the suite's hard workloads
    stale: Literal["redo", "keep"] | None = None
