"""Run a record's cell again, and say whether the two agree."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nanbench.commands.shared import default_to_one_thread, writing_to
from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("record", type=Path, metavar="RECORD")
    parser.add_argument("--data", type=Path, metavar="DIR", help="its prepared corpus; default: out/data/CORPUS")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: out/reproduced/KEY")
    parser.add_argument("--from", dest="origin", type=Path, metavar="CELL", help="a fork's parent, as it was run here")


def run(options: Namespace) -> int:
    from nanbench.bench.analysis.agreement import compare, encoding_note
    from nanbench.bench.claims import CLAIM_FILE, Claim, local_record
    from nanbench.bench.config.cell import Cell
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.records import Record
    from nanbench.bench.report.formats import plain_table

    path = options.record / "record.json" if options.record.is_dir() else options.record
    old = local_record(path)
    cell = Cell.recorded(old, path)
    data, out = options.data or Path("out", "data", old.corpus), options.out or Path("out", "reproduced", cell.key)
    if (out / "record.json").resolve() == path.resolve():
        raise InputError(f"{out}: holds the record itself, which would be overwritten. Choose another --out.")
    if not (options.data or data.exists()):
        raise InputError(
            f"{data}: not there. Give --data, or make it: nanbench prepare {old.corpus} SOURCE --out {data}"
        )
    corpus = Corpus(data)
    other_data = encoding_note(old, corpus)

    from nanbench.bench.data.targets import load_targets
    from nanbench.bench.training.forks import Origin
    from nanbench.bench.training.labelling import ensure_targets
    from nanbench.bench.training.run import claim_folder, run_cell

    origin = None
    if old.parent:
        folder = options.origin or Path("out", "reproduced", old.parent.key)
        if not (options.origin or (folder / "record.json").exists()):
            raise InputError(
                f"{path}: a fork. First reproduce its parent, whose key is {old.parent.key}, or give --from."
            )
        origin = Origin.read(folder)
    default_to_one_thread()
    with writing_to(out):
        if claim_folder(cell, corpus, out):  # an earlier reproduction proves nothing of today's code
            Claim.of(cell, corpus.summary["fingerprint"]).write(out / CLAIM_FILE)
            (out / "record.json").unlink()
        run_cell(cell, load_targets(cell, corpus, ensure_targets(cell, corpus, out / "targets")), out, origin=origin)
    agreement = compare(old, Record.read(out / "record.json"))
    if other_data:
        print(other_data)
    if old.code != cell.code:
        print(f"The record is of other code than is in {' or '.join(map(str, cell.own_files))} now.")
    if not old.holds_under(cell.protocol):
        print(f"The record is of protocol {old.protocol}. This run has the corrected sums of protocol {cell.protocol}.")
    print(f"{plain_table(agreement.lines)}\n{cell.name} {agreement.finding}")
    return 0 if agreement.agrees else 1
