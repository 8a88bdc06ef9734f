"""What `nanbench explain` says of the LibriSpeech runs of the AlgoPerf competition, by MLCommons.

Give a checkout of mlcommons/submissions_algorithms at 12c8e4e. The submissions are sorted by name. `explain` was
developed on the second, the fourth and so on, and is scored on the others.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from keeping import keep

from nanbench.explain.judge import judge
from nanbench.explain.logs import read_log

LABELS = ("healthy", "turned NaN", "collapsed", "never learned")
VERDICTS = {"no_failure": "no failure", "cannot_tell": "cannot tell", "failed": "failed"}
LEARNED = 0.5  # a validation WER below this
AT_CHANCE = 0.8


def label_of(path: Path) -> str:
    """Labels a run by its validation results alone. An empty loss beside a WER is a NaN."""
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if row.get("validation/wer")]
    rates = [float(row["validation/wer"]) for row in rows]
    if rows and not rows[-1]["validation/ctc_loss"]:
        return "turned NaN"
    if min(rates, default=1) >= LEARNED:
        return "never learned"
    return "collapsed" if rates[-1] >= AT_CHANCE else "healthy"


def submission_of(path: Path) -> str:
    return path.parents[3].name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--development", action="store_true", help="list the misread runs of the other half")
    options = parser.parse_args()
    runs = sorted(options.checkout.glob("**/librispeech_*/trial_*/measurements.csv"))
    submissions = sorted(set(map(submission_of, runs)))[options.development :: 2]
    counts = Counter()
    for path in (path for path in runs if submission_of(path) in submissions):
        label, verdict = label_of(path), judge(read_log(path)).verdict
        counts[label, verdict] += 1
        if options.development and (label == "healthy") != (verdict == "no_failure"):
            print(label, verdict, path)
    lines = [["run", "count", *VERDICTS.values()]]
    for label in LABELS:
        own = [counts[label, verdict] for verdict in VERDICTS]
        lines.append([label, *map(str, (sum(own), *own))])
    if options.development:
        print(*lines, sep="\n")
        return
    note = f"{counts.total()} of the {len(runs)} runs, of {len(submissions)} unseen submissions."
    keep("explain-real-runs", lines, note)


if __name__ == "__main__":
    main()
