"""The benchmark judges the watch: its false alarms on healthy runs, and the notice that it gave of each NaN."""

import argparse
import subprocess
import sys
from pathlib import Path

from keeping import keep

from nanbench.bench.analysis.outcomes import outcome_of, wer_of
from nanbench.bench.analysis.reading import read_records
from nanbench.bench.config.cell import Cell
from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.home import HOME
from nanbench.bench.records import RECORD_FILE, Record
from nanbench.bench.report.captions import source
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
    cell, corpus = Cell.of(recipe, "fixed", "fp16", "main"), "librispeech" if recipe == "w2v2_finetune" else "grid"
    if not ((folder := out / "watched" / recipe) / RECORD_FILE).exists():
        targets = ["--targets", out / "targets" / corpus / cell.targets_key] if cell.targets_key else []
        axes = ["--variant", cell.variant, "--precision", cell.precision, "--size", cell.size, *targets]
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
    note = source([run for run, _ in runs], runs[0][0].protocol)
    keep("watch-false-alarms", [["healthy run", "updates", "findings"], *lines], f"{note} This table was made on")


def notice() -> None:
    """From the published records. Until its first finding, a mended run is the unwatched run of the same seed."""
    runs = [run for run in read_records([HOME / "results/records"]) if not run.is_sweep]
    mended = sorted((run for run in runs if run.variant == "watch_mend"), key=lambda run: run.seed)
    lines = [["seed", "first warning", "NaN without the watch", "notice, in updates", "with --mend", "WER, %"]]
    for run in mended:
        same = (run.recipe, run.stress, run.seed, run.hardware, "reported", "fp16")
        plain = next(
            each
            for each in runs
            if same == (each.recipe, each.stress, each.seed, each.hardware, each.variant, each.precision)
        )
        first = plain.first_nonfinite_update or plain.updates  # which counts no skipped update, as the watch does
        warned = next((each.step for each in run.findings if each.kind == "growth"), None)
        gap, wer = "none" if warned is None else str(first - warned), wer_of(run)
        lines.append(
            [
                str(run.seed),
                str(warned or "none"),
                str(first),
                gap,
                outcome_of(run),
                "" if wer is None else f"{wer:.1f}",
            ]
        )
    keep(
        "watch-notice",
        lines,
        f"{recipe_title(mended[0].recipe)} in fp16, at the hard workload. "
        f"{source(mended, mended[0].protocol)} This table was made on",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["notice", "false-alarms", "whisper", *recipe_files()], help="or one of the healthy runs"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="of suite=main, with its corpora and targets")
    options = parser.parse_args()
    default_to_one_thread()
    if options.part == "notice":
        notice()
    elif options.part == "false-alarms":
        false_alarms(options.out)
    else:
        print(whisper_run(options.out) if options.part == "whisper" else nominal_run(options.part, options.out)[1])


if __name__ == "__main__":
    main()
