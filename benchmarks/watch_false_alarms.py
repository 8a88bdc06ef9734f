"""The watch's false alarms on the benchmark's healthy runs."""

import argparse
import subprocess
import sys
from pathlib import Path

from keeping import keep

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.words import recipe_title
from nanbench.commands.shared import default_to_one_thread
from nanbench.findings.ledger import FINDINGS_FILE, Findings

WHISPER = Path(__file__).with_name("whisper_finetuning.py")


def watched(folder: Path, *command: object) -> None:
    words = [sys.executable, "-m", "nanbench", "watch", "--out", folder / "watch", "--", sys.executable, *command]
    subprocess.run(list(map(str, words)), check=True)


def kinds_found(folder: Path) -> str:
    stored = Findings.read(folder / "watch" / FINDINGS_FILE)
    if not stored.watched or any("has stopped" in note for note in stored.notes):
        sys.exit(f"{folder}: was not watched to its end.")
    return ", ".join(f"{each.kind} at {each.step}" for each in stored.findings) or "none"


def nominal_run(recipe: str, out: Path) -> tuple[Record, str]:
    """Its record is that of the same cell without the watch, and can be published as such."""
    spec, corpus = RunSpec.of(recipe, "fixed", "fp16", "main"), "librispeech" if recipe == "w2v2_finetune" else "grid"
    if not ((folder := out / "watched" / recipe) / RECORD_FILE).exists():
        targets = ["--targets", out / "targets" / corpus / spec.targets_key] if spec.targets_key else []
        axes = ["--variant", spec.variant, "--precision", spec.precision, "--size", spec.size, *targets]
        watched(folder, "-m", "nanbench", "train", recipe, "--data", out / "data" / corpus, "--out", folder, *axes)
    return Record.read(folder / RECORD_FILE), kinds_found(folder)


def whisper_run(out: Path) -> str:
    if not (done := out / "watched/whisper/done").exists():
        watched(done.parent, WHISPER, out / "data/librispeech")
        done.touch()
    return kinds_found(done.parent)


def false_alarms(out: Path) -> None:
    runs = [nominal_run(recipe, out) for recipe in recipe_files()]
    lines = [[f"{recipe_title(run.recipe)}, fixed, in fp16", str(run.updates), found] for run, found in runs]
    lines.append(["whisper-tiny, fine-tuned on LibriSpeech in bf16", "50", whisper_run(out)])
    records = [run for run, _ in runs]
    note = f"{data_note(records)} {hardware_note(records, records[0].protocol)}"
    keep("watch-false-alarms", [["healthy run", "updates", "findings"], *lines], f"{note} This table was made on")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["whisper", *recipe_files()], help="only this run")
    parser.add_argument("--out", type=Path, default=Path("out"), help="of suite=main, with its corpora and targets")
    options = parser.parse_args()
    default_to_one_thread()
    if options.part is None:
        false_alarms(options.out)
    else:
        print(whisper_run(options.out) if options.part == "whisper" else nominal_run(options.part, options.out)[1])


if __name__ == "__main__":
    main()
