"""The real command, on real trainers that know nothing of it."""

import json
import os
import signal
import subprocess
import sys
import wave
from pathlib import Path

import pytest
import torch
from field import born_line

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("trainers")
WATCH = [sys.executable, "-m", "nanbench", "watch"]


def watched(folder, *command, flags=()):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*WATCH, *flags, "--", *command], cwd=folder, env=environment, capture_output=True, text=True, timeout=400
    )
    stored = json.loads((folder / "nanbench-watch/findings.json").read_text())
    assert stored["format"] == 1 and "the watch has stopped" not in done.stderr, done.stderr
    return done, stored["findings"]


def on_libraries(*values):
    return pytest.param(*values, marks=pytest.mark.libraries)


@pytest.mark.parametrize(
    ("script", "launcher", "expected"),
    [
        on_libraries("hf_trainer", [], {"step": 3, "stage": "forward", "samples": [41], "fails_in_fp32": True}),
        on_libraries(
            "with_accelerate",
            ["-m", "accelerate.commands.launch", "--cpu"],
            {"precision": "bf16", "fails_in_fp32": False},
        ),
        on_libraries("with_lightning", [], {"step": 6, "stage": "backward", "samples": ["utt22"]}),
        ("gan", [], {"step": 8, "stage": "backward", "module": "Generator", "samples": [4]}),
        on_libraries("compiled", [], {"step": 5, "stage": "forward", "op": "log", "samples": [1]}),
    ],
)
def test_a_trainers_fault_is_the_one_finding(tmp_path, cli, script, launcher, expected):
    done, findings = watched(tmp_path, sys.executable, *launcher, SCRIPTS / f"{script}.py")
    assert done.returncode == 0 and len(findings) == 1, done.stderr
    assert {name: findings[0][name] for name in ("location", *expected)} == {
        "location": born_line(SCRIPTS / f"{script}.py"),
        **expected,
    }
    assert all(part in done.stderr for part in cli("explain", tmp_path / "nanbench-watch").strip().split("\n\n"))
    if script == "hf_trainer":  # its own log, as it printed it
        (tmp_path / "log").write_text(done.stdout)
        assert (
            "the Trainer. The run has failed" in (words := cli("explain", tmp_path / "log"))
            and "Last at epoch 0.5" in words
        )
    if script == "with_lightning":
        assert "Last at epoch 0, step 5" in cli("explain", next(tmp_path.glob("lightning_logs/*/*tfevents*")))


def on_two_ranks(folder, script, *arguments, flags=("--mend",)):
    torchrun = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    (folder / "run.sh").write_text(f"{torchrun} {SCRIPTS / script} {' '.join(arguments)}\n")
    return watched(folder, "sh", "run.sh", flags=flags)


def test_a_rank_that_reads_its_nan_loss_does_not_hang_the_others(tmp_path):
    done, (finding,) = on_two_ranks(tmp_path, "ddp_reads_its_loss.py")
    assert (done.returncode, done.stdout.count("done")) == (0, 2), done.stderr
    assert (finding["rank"], finding["step"], finding["samples"], finding["was_mended"]) == (0, 3, [1], True)


def test_under_fsdp2_the_rank_step_module_and_line_are_named(tmp_path):
    done, (finding,) = on_two_ranks(tmp_path, "fsdp2.py")
    assert (finding["rank"], finding["step"], finding["module"], finding["samples"]) == (1, 3, "0.0", [2]), done.stderr
    assert finding["location"] == born_line(SCRIPTS / "fsdp2.py")
    assert (done.returncode, done.stdout.count("nan"), done.stdout.count("step 6")) == (0, 1, 2)


def test_a_criterion_that_calls_ddp_with_synchronised_statistics_is_replayed_on_one_rank(tmp_path):
    done, (finding,) = on_two_ranks(tmp_path, "criterion_calls_ddp.py", flags=())
    assert (finding["rank"], finding["step"], finding["module"], finding["fails_in_fp32"]) == (1, 4, "energy", False), (
        done.stderr
    )
    assert done.returncode == 0 and ["energy"] in [cure.get("modules") for cure in finding["cures"]]


@pytest.mark.libraries
def test_lightning_is_diagnosed_under_ddp(tmp_path):
    done, (finding,) = watched(tmp_path, sys.executable, SCRIPTS / "with_lightning.py", "ddp", flags=["--mend"])
    assert (finding["location"], finding["samples"]) == (born_line(SCRIPTS / "with_lightning.py"), ["utt22"]), (
        done.stderr
    )
    first, second = (torch.load(tmp_path / f"weight-{rank}.pt") for rank in (0, 1))
    assert first.isfinite().all() and torch.equal(first, second)


@pytest.mark.libraries
@pytest.mark.parametrize("flags", [["--emulate", "fp16"], []])
def test_the_trainers_fp16_is_emulated_on_request_and_is_otherwise_said_to_be_fp32(tmp_path, flags):
    done, findings = watched(tmp_path, sys.executable, SCRIPTS / "hf_trainer_fp16.py", flags=flags)
    expected = [(born_line(SCRIPTS / "hf_trainer_fp16.py"), "fp16", False)] * bool(flags)
    assert [(each["location"], each["precision"], each["fails_in_fp32"]) for each in findings] == expected, done.stderr
    assert done.returncode == 0 and ("all fp32" in done.stderr) == (not flags)


def test_no_finding_is_lost_to_a_later_command_or_to_one_at_the_same_time(tmp_path):
    failing = [sys.executable, SCRIPTS.parents[1] / "runs" / "state_in_plain_attributes.py"]
    waiting = [*WATCH, "--", sys.executable, "-c", "print(flush=True); input()"]
    watched(tmp_path, *failing)
    with subprocess.Popen(waiting, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        watched(tmp_path, *failing)
        other.communicate(b"\n")
    stored = {path.parent.name: json.loads(path.read_text())["findings"] for path in tmp_path.rglob("findings.json")}
    assert {name: len(some) for name, some in stored.items()} == {"earlier-1": 1, "run-2": 1, "nanbench-watch": 0}
    assert (tmp_path / "nanbench-watch/earlier-1" / stored["earlier-1"][0]["incident"] / "step.pt").exists()


def test_of_two_ranks_the_guilty_one_is_named_and_both_are_mended_alike(tmp_path):
    done, (finding,) = on_two_ranks(tmp_path, "two_ranks.py")
    assert (finding["rank"], finding["step"], finding["samples"]) == (1, 6, [2]), done.stderr
    assert finding["location"] == born_line(SCRIPTS / "two_ranks.py") and "run 1 in fp32" in finding["mended"]
    first, second = done.stdout.splitlines()
    assert first == second and float(first.split()[1]) >= 16, "the same weights, and a scale that has stopped sinking"


@pytest.mark.libraries
def test_espnets_asr_train_gets_the_utterance_whose_transcript_is_too_long(tmp_path, cli):
    names = [f"utt{number}" for number in range(8)]
    for name in names:
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((torch.randn(8000) * 3000).short().numpy().tobytes())
    tables = {"wav.scp": "{0} {0}.wav", "speech_shape": "{0} 8000", "text": "{0} {1}"}
    for table, line in tables.items():
        (tmp_path / table).write_text(
            "".join(line.format(name, "ab" * (40 if name == "utt5" else 2)) + "\n" for name in names)
        )
    (tmp_path / "tokens").write_text("<blank>\n<unk>\na\nb\n<sos/eos>\n")
    data = [
        f"--{split}_{option}"
        for split in ("train", "valid")
        for option in (
            "data_path_and_name_and_type=wav.scp,speech,sound",
            "data_path_and_name_and_type=text,text,text",
            "shape_file=speech_shape",
        )
    ]
    options = (
        "--output_dir=exp --token_list=tokens --token_type=char --batch_type=unsorted --batch_size=2 --max_epoch=1 "
    )
    options += (
        "--encoder=transformer --encoder_conf={output_size:\t8,linear_units:\t8,num_blocks:\t1} --log_interval=1 "
    )
    options += "--model_conf={ctc_weight:\t1.0} --ctc_conf={zero_infinity:\tfalse} "
    options += "--use_tensorboard=false --use_matplotlib=false"
    words = [word.replace("\t", " ") for word in options.split(" ")]
    done, findings = watched(tmp_path, sys.executable, "-m", "espnet2.bin.asr_train", *data, *words)
    assert [(finding["op"], finding["samples"]) for finding in findings] == [("ctc_loss", ["utt5"])], done.stderr
    assert "no alignment fits" in findings[0]["explanation"] and "/espnet2/" in findings[0]["location"]
    (tmp_path / "train.log").write_text(done.stderr)
    assert "A log of ESPnet" in cli("explain", tmp_path / "train.log")


def test_the_commands_output_status_signals_and_own_sitecustomize_are_kept(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    program = "import sys, time; print(sys.argv[1:], flush=True); sys.exit(7) if sys.stdin.read() else time.sleep(60)"
    command = [*WATCH, "--", sys.executable, "-c", program, "--out", "$x"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, input="end", capture_output=True, text=True)
    assert (
        done.returncode == 7
        and done.stdout.endswith("own\n['--out', '$x']\n")
        and "saw no PyTorch training" in done.stderr
    )
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_wrong_command_is_refused_in_words(cli, tmp_path):
    assert "write: python train.py" in cli("watch", "--out", tmp_path, "--", "train.py", fails=True)
    assert "after --" in cli("watch", fails=True)
