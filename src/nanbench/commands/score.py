"""Score hypotheses against references. Each line of both files is an id, then the words."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.errors import InputError
from nanbench.files import read_keyed


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, metavar="REF")
    parser.add_argument("hypothesis", type=Path, metavar="HYP")
    parser.add_argument("--json", action="store_true")


def run(options: Namespace) -> None:
    from nanbench.bench.scoring.wer import WordErrors

    said, heard = read_keyed(options.reference), read_keyed(options.hypothesis)
    if strangers := [name for name in heard if name not in said]:
        raise InputError(
            f'{options.hypothesis}: {len(strangers)} id(s) are not in {options.reference}, such as "{strangers[0]}". '
            "Each line must start with an utterance's id, then white space."
        )
    errors = WordErrors.between(said.values(), (heard.get(name, "") for name in said))
    if errors.wer is None:
        raise InputError(f"{options.reference}: holds no words. Each line is an id, then white space, then the words.")
    (low, high), missing = errors.interval(), len(said) - len(heard)
    if options.json:
        counts = {"errors": errors.errors, "words": errors.words, "utterances": errors.utterances, "missing": missing}
        print(json.dumps({"wer": errors.wer, "interval": [low, high], **counts}))
        return
    print(
        f"WER {errors.wer:.2f}% (95% interval {low:.2f} to {high:.2f}): "
        f"{errors.errors} errors in {errors.words} words of {errors.utterances} utterances"
    )
    if missing:
        print(f"{missing} utterance(s) have no hypothesis, and count as wholly deleted.")
