"""Where the package is, and the Snakefile and recipes that come with it."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# Inside an installed wheel, or at the top of a checkout.
HOME = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
RESULTS = HOME / "results"
