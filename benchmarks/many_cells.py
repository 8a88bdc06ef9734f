"""The time of a dry run of 10,000 cells, and of their report, beside that of a few. Run it alone."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from keeping import keep

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.home import HOME

SUITE = "groups: [{{corpus: synthetic, recipes: {}, precisions: [fp16], stress: [1, 3, 10, 30, 100], seeds: {}}}]"
CELLS_PER_SEED = 10 * len(recipe_files())


def seconds(folder: Path, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "nanbench", *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def redrawn(tally: list[list[int]], dice: random.Random) -> list[list[int]]:
    """As many utterances, drawn from these, as another seed might give."""
    utterances = [(errors, words) for errors, words, times in tally for _ in range(times)]
    return [[*kind, times] for kind, times in sorted(Counter(dice.choices(utterances, k=len(utterances))).items())]


def invent_records(folder: Path, count: int) -> None:
    """Published records under other seeds, each with tallies of its own."""
    published = [json.loads(path.read_text()) for path in sorted(HOME.glob("results/records/**/*.json"))]
    folder.mkdir()
    for seed in range(count):
        record, dice = published[seed % len(published)], random.Random(seed)
        scores = [score | {"tally": redrawn(score["tally"], dice)} for score in record["scores"]]
        (folder / f"{seed}.json").write_text(json.dumps(record | {"seed": seed, "scores": scores}))


def main() -> None:
    lines = [["cells", "dry run, s", "report, s"]]
    for seeds in (1, 10_000 // CELLS_PER_SEED):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "many.yaml").write_text(SUITE.format(list(recipe_files()), list(range(seeds))))
            invent_records(folder / "records", seeds * CELLS_PER_SEED)
            dry = seconds(folder, "run", "--dry-run", "--config", "suite=many.yaml")
            report = seconds(folder, "report", "records", "--out", "report")
        lines.append([f"{seeds * CELLS_PER_SEED:,}", f"{dry:.1f}", f"{report:.1f}"])
    keep("many-cells", lines, every_core=True)


if __name__ == "__main__":
    main()
