"""Score hypotheses. Each file is Kaldi text or trn, or CSV, TSV or JSON Lines with named columns."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, metavar="REF")
    parser.add_argument("hypothesis", type=Path, metavar="HYP")
    parser.add_argument("--json", action="store_true")


def run(options: Namespace) -> None:
    from nanbench.bench.scoring.transcripts import read_transcripts
    from nanbench.bench.scoring.wer import BY_CHARACTER, Unit, WordErrors, unit_for

    said = read_transcripts(options.reference, heard=False)
    heard = read_transcripts(options.hypothesis, heard=True)
    blank = [name for name, text in said.items() if text is None]
    if blank:
        raise InputError(f'{options.reference}: the text of "{blank[0]}" is missing, or is a mark such as NaN or null.')
    strangers = [name for name in heard if name not in said]
    if strangers:
        raise InputError(
            f'{options.hypothesis}: {len(strangers)} id(s) are not in {options.reference}, such as "{strangers[0]}". '
            "Each line must start with an utterance's id, then white space."
        )
    references, hypotheses = ([texts.get(name) or "" for name in said] for texts in (said, heard))
    unit: Unit = "character" if "character" in (unit_for(references), unit_for(hypotheses)) else "word"
    errors = WordErrors.between(references, hypotheses, unit)
    if errors.wer is None:
        raise InputError(f"{options.reference}: holds no words. Each line is an id, then white space, then the words.")
    (low, high) = errors.interval()
    missing = sum(heard.get(name) is None for name in said)
    if options.json:
        counts = {"errors": errors.errors, "words": errors.words, "utterances": errors.utterances, "missing": missing}
        print(json.dumps({"wer": errors.wer, "unit": unit, "interval": [low, high], **counts}))
        return
    print(
        f"{unit[0].upper()}ER {errors.wer:.2f}% (95% interval {low:.2f} to {high:.2f}): "
        f"{errors.errors} errors in {errors.words} {unit}s of {errors.utterances} utterances"
    )
    if unit == "character":
        print(BY_CHARACTER)
    if missing:
        print(f"{missing} utterance(s) have no hypothesis, and count as wholly deleted.")
