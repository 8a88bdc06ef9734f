"""Train a published or stored run again, and say whether the two agree."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nanbench.bench.locks import writing_to
from nanbench.commands.shared import default_to_one_thread, usable_cores
from nanbench.errors import InputError

if TYPE_CHECKING:
    from nanbench.bench.config.run_spec import RunSpec
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.records import Record
    from nanbench.bench.training.forks import Origin

_OUT = Path("out")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("record", metavar="KEY", help="a key from a table, or the path of a record")
    parser.add_argument("--corpora", metavar="DIR", help="the folder that holds grid/ or LibriSpeech/; default: fetch")
    parser.add_argument("--mirror", metavar="URL", help="a folder on the web that has the archives")
    parser.add_argument("--data", type=Path, metavar="DIR", help="its prepared corpus; default: found or prepared")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: out/reproduced/KEY")
    parser.add_argument("--from", dest="origin", type=Path, metavar="RUN", help="a fork's parent, as it was run here")


def run(options: Namespace) -> int:
    from nanbench.bench.claims import local_record
    from nanbench.bench.config.run_spec import RunSpec
    from nanbench.bench.corpora.downloading import require_web_address
    from nanbench.bench.corpora.store import Corpus
    from nanbench.bench.report.agreement import compare
    from nanbench.bench.report.formats import plain_table
    from nanbench.bench.runtime import devices, machine
    from nanbench.bench.workflow.finding_records import find_record, published_beside
    from nanbench.bench.workflow.record_data import Places, data_of, encoding_note

    require_web_address(options.mirror)
    default_to_one_thread()
    path = find_record(options.record, _OUT, machine.hardware(devices.find_device()))
    old = local_record(path)
    spec = RunSpec.recorded(old, path)
    out = options.out or _OUT / "reproduced" / spec.key
    if (out / "record.json").resolve() == path.resolve():
        raise InputError(f"{out}: holds the record itself, which would be overwritten. Choose another --out.")
    origin = _origin(old, path, options.origin)
    if options.data:
        corpus = Corpus(options.data)
    else:
        corpus = data_of(
            old, Places(_OUT, options.corpora, options.mirror), video=spec.reads_video, jobs=usable_cores()
        )
    other_data = encoding_note(old, corpus)

    agreement = compare(old, _train(spec, corpus, out, origin), published_beside(old))
    if other_data:
        print(other_data)
    if old.code != spec.code:
        print(f"The record is of other code than is in {' or '.join(map(str, spec.own_files))} now.")
    if not old.holds_under(spec.protocol):
        print(f"The record is of protocol {old.protocol}. This run is of protocol {spec.protocol}, which corrects it.")
    print(f"{plain_table(agreement.lines)}\n{spec.name} {agreement.finding}")
    return 0 if agreement.agrees else 1


def _origin(record: "Record", path: Path, given: Path | None) -> "Origin | None":
    from nanbench.bench.training.forks import Origin

    if record.parent is None:
        return None
    folder = given or _OUT / "reproduced" / record.parent.key
    if not (given or (folder / "record.json").exists()):
        raise InputError(
            f"{path}: a fork. First reproduce its parent, whose key is {record.parent.key}, or give --from."
        )
    return Origin.read(folder)


def _train(spec: "RunSpec", corpus: "Corpus", out: Path, origin: "Origin | None") -> "Record":
    from nanbench.bench.claims import CLAIM_FILE, Claim
    from nanbench.bench.data.targets import load_targets
    from nanbench.bench.records import RECORD_FILE, Record
    from nanbench.bench.training.folder import claim_folder
    from nanbench.bench.training.labelling import ensure_targets
    from nanbench.bench.training.run import train_and_score

    with writing_to(out):
        if claim_folder(spec, corpus, out):  # an earlier reproduction proves nothing of today's code
            Claim.of(spec, corpus.summary["fingerprint"]).write(out / CLAIM_FILE)
            (out / RECORD_FILE).unlink()
        targets = load_targets(spec, corpus, ensure_targets(spec, corpus, out / "targets"))
        train_and_score(spec, targets, out, origin=origin)
    return Record.read(out / RECORD_FILE)
