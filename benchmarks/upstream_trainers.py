"""The reports' own trainers, unedited and small, in emulated fp16 under the watch: as reported, and with the fix."""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from keeping import OUT, keep
from upstream import programs
from upstream.fairseq_data import write_lists

from nanbench.findings.finding import Finding
from nanbench.findings.ledger import FINDINGS_FILE, Findings

_SMALL_FAIRSEQ = """
    task.data={data} task.max_sample_size=16000 task.min_sample_size=16000 dataset.max_tokens=64000
    dataset.num_workers=0 dataset.disable_validation=true dataset.required_batch_size_multiple=1
    distributed_training.distributed_world_size=1 checkpoint.no_save=true common.log_interval=1 hydra.run.dir=.
    +model.encoder_layers=2 +model.encoder_attention_heads=2 +model.encoder_ffn_embed_dim=128 +model.conv_pos=16
    +model.mask_length=3 model.final_dim=32 model.encoder_layerdrop=0
    optimization.max_update={updates} optimization.lr=[{rate}] lr_scheduler.warmup_updates={warmup}
"""
_FRONT_END = "model.conv_feature_layers='[(32,80,20),(32,4,4),(32,4,4)]'"


class Trainer(NamedTuple):
    title: str
    command: str
    loss: str  # a pattern that finds it in the log
    updates: int
    rate: float  # the peak
    own_rate: float
    fix: str
    fp32: str = ""  # the modules that the fix runs in fp32, where the command does not know them


TRAINERS = {
    "avec_ao": Trainer(
        "AVEC",
        "{folder}/AVEC/main.py -c upstream/avec_config.py",
        r"loss: (\S+) -[^\r\n]*100%",
        14,
        3e-4,
        1.05e-3,
        "attention in fp32",
    ),
    "voicebox": Trainer(
        "voicebox-pytorch",
        "-m upstream.voicebox_training",
        r"\d: loss: (\S+)",
        200,
        0.033,
        3e-4,
        "the usual score factor, and the feed-forward in fp32",
    ),
    "w2v2_conformer": Trainer(
        "fairseq's wav2vec 2.0 Conformer, pre-training",
        f"""-m upstream.fairseq_training --config-dir {{folder}}/fairseq/examples/wav2vec/config/pretraining
        --config-name wav2vec2_conformer_base_librispeech {_SMALL_FAIRSEQ} +{_FRONT_END}
        +model.extractor_mode=layer_norm model.encoder_embed_dim=256
        +model.latent_vars=16 +model.num_negatives=10 criterion.loss_weights=[0.1,0]""",
        r'train_inner.*"loss": "(\S+)"',
        100,
        0.3,
        5e-4,
        "attention and batch norm in fp32",
        r"\.(self_attn|batch_norm)$",
    ),
    "speech2c": Trainer(
        "Speech2C, pre-training",
        f"""-m upstream.fairseq_training --config-dir {{folder}}/SpeechT5/Speech2C/speech2c/config
        --config-name speech2c_base_librispeech common.user_dir={{folder}}/SpeechT5/Speech2C/speech2c {_SMALL_FAIRSEQ}
        {_FRONT_END} model.extractor_mode=layer_norm common.tensorboard_logdir=null task.label_dir={{data}}
        task.labels=[km] model.label_rate=50 distributed_training.distributed_port=-1 +model.encoder_embed_dim=64
        +model.decoder_embed_dim=64 +model.decoder_ffn_embed_dim=128 +model.decoder_layers=1
        +model.decoder_attention_heads=2 model.mask_prob=0.4 criterion.loss_weights=[0]""",
        r'train_inner.*"loss": "(\S+)"',
        150,
        0.5,
        5e-4,
        "attention in fp32",
        r"\.(self_attn|encoder_attn)$",
    ),
}


class Run(NamedTuple):
    error: str | None
    losses: list[float]
    findings: list[Finding]

    @property
    def failure(self) -> Finding | None:
        return next((each for each in self.findings if each.kind == "nonfinite"), None)

    @property
    def ending(self) -> str:
        if self.error:
            return self.error
        failures = [each for each in self.findings if each.kind == "nonfinite"]
        if left := [each.step for each in failures if not each.was_mended]:
            return f"no error, but NaN losses from step {left[0]}"
        return "finite after the mend" if failures else "stays finite"

    @property
    def course(self) -> str:
        """Means of a few finite losses: the first, the lowest and the last."""
        if not (losses := [loss for loss in self.losses if loss == loss]):
            return "none is finite"
        size = max(1, len(losses) // 30)
        means = [mean(losses[start : start + size]) for start in range(len(losses) - size + 1)]
        return f"{means[0]:.2f}, {min(means):.2f}, {means[-1]:.2f}"


def trained(recipe: str, variant: str, folder: Path, python: Path, speech: Path) -> Run:
    """A run that has ended is kept, so the command can be stopped and started again."""
    trainer, data = TRAINERS[recipe], (OUT / "upstream/data").absolute()
    out = (OUT / "upstream" / recipe / variant).absolute()
    if not (out / "status").exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        if trainer.fp32:
            programs.ensure_batching(folder / programs.SOURCES[recipe][-1], python)
            if not (data / "valid.km").exists():
                write_lists(speech, data)
        values = {"folder": folder, "data": data, "updates": trainer.updates, "rate": trainer.rate}
        words = [word.format(**values, warmup=trainer.updates // 2) for word in trainer.command.split()]
        variables = {"SPEECH": speech, "VARIANT": variant, "UPDATES": trainer.updates, "RATE": trainer.rate}
        variables |= {"FP32": trainer.fp32 if variant == "fixed" else ""}
        environment = programs.variables(folder, recipe) | {name: str(value) for name, value in variables.items()}
        command = [
            python,
            "-m",
            "nanbench",
            "watch",
            "--emulate",
            "fp16",
            "--out",
            "watch",
            *["--mend"] * (variant == "mended"),
        ]
        command += ["--", python, *words]
        with (out / "log.txt").open("w") as log:
            status = subprocess.run(command, cwd=out, env=environment, stdout=log, stderr=log).returncode
        if not Findings.read(out / "watch" / FINDINGS_FILE).watched:
            raise SystemExit(f"{out}/log.txt: the training did not start.")
        (out / "status").write_text(json.dumps(status))
    log = (out / "log.txt").read_text()
    errors = re.findall(r"^\w*Error: [^(.\n]*", log, re.MULTILINE) if json.loads((out / "status").read_text()) else []
    losses = [float(each) for each in re.findall(trainer.loss, log)]
    return Run(errors[0].strip() if errors else None, losses, Findings.read(out / "watch" / FINDINGS_FILE).findings)


def _named(failure: Finding) -> str:
    cause = failure.diagnosis
    in_fp32 = {True: ", and in fp32 too", False: ", but not in fp32", None: ""}[cause.fails_in_fp32]
    return f"step {failure.step}: {cause.op} in {cause.module}, {Path(cause.location or '').name}{in_fp32}"


def line(trainer: Trainer, reported: Run, fixed: Run, mended: Run | None = None) -> list[str]:
    failures = [each for each in reported.findings if each.kind == "nonfinite"]
    return [
        trainer.title,
        f"{trainer.rate:g} (×{float(f'{trainer.rate / trainer.own_rate:.2g}'):,g})",
        reported.ending,
        "; ".join(map(_named, failures[:2])) or "no NaN",
        reported.course,
        f"{trainer.fix}: {fixed.ending}",
        fixed.course,
        mended.ending if mended else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    programs.add_arguments(parser, list(TRAINERS))
    parser.add_argument("--speech", type=Path, required=True, help="a part of LibriSpeech, such as train-clean-5")
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder, python = programs.prepared(options)
    lines = [["program", "peak rate", "as reported", "the watch names", "loss", "with the fix", "loss", "with --mend"]]
    for recipe in options.recipes:
        runs = [trained(recipe, name, folder, python, options.speech.resolve()) for name in ("reported", "fixed")]
        runs += [trained(recipe, "mended", folder, python, options.speech.resolve())] if runs[0].failure else []
        lines.append(line(TRAINERS[recipe], *runs))
    updates = sorted(TRAINERS[recipe].updates for recipe in options.recipes)
    note = (
        f"One seed, on {len(list(options.speech.rglob('*.flac')))} LibriSpeech clips, "
        f"for {updates[0]} to {updates[-1]} "
        "updates in emulated fp16. Each model has two or three layers. The rate is also given as a multiple of the "
        "program's own. The three losses are the first, the lowest and the last. "
        "In wav2vec 2.0's pre-training, chance is 3.46."
    )
    keep("upstream-trainers", lines, note)


if __name__ == "__main__":
    main()
