"""What a dead run leaves. The logs are made up, in each trainer's format."""

import argparse
import gzip
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from nanbench.explain import text as log_text

FAIRSEQ = (
    """\
2026-03-01 10:00:00 | INFO | train_inner | {"epoch": 34, "update": 33.9, "loss": "2.61", "num_updates": "21800", "gnorm": "0.52", "loss_scale": "0.5"}
2026-03-01 10:09:00 | INFO | train_inner | epoch 035:    200 / 640 loss=2.598, ntokens=1.2e+05, num_updates=22000, lr=0.0003, gnorm=0.61, loss_scale=1
"""
    + "".join(
        f"2026-03-01 10:10:00 | INFO | fairseq.trainer | NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {2.0**-n}\n"
        for n in range(1, 14)
    )
    + """\
2026-03-01 10:11:00 | WARNING | fairseq.nan_detector | Inf detected in output of , shape: torch.Size([101, 6, 120]), forward
FloatingPointError: Minimum loss scale reached (0.0001). Your loss is probably exploding.
"""
)
ICEFALL = """\
2026-03-01 10:00:00,1 INFO [train.py:1031] (0/4) Epoch 3, batch 50, loss[loss=0.31, simple_loss=0.35, over 7200.00 frames. ], tot_loss[loss=0.3, over 3e5 frames. ], batch size: 21, lr: 2.0e-02, grad_scale: 16.0
2026-03-01 10:01:00,1 INFO [train.py:1031] (0/4) Epoch 3, batch 100, loss[loss=nan, simple_loss=inf, over 7100.00 frames. ], tot_loss[loss=nan, over 3e5 frames. ], batch size: 22, lr: 2.0e-02, grad_scale: 0.001953125
RuntimeError: grad_scale is too small, exiting: 7.45e-09
"""
ESPNET = """\
[node] 2026-03-01 10:00:00,1 (trainer:754) INFO: 2epoch:train:1-100batch: iter_time=0.001, loss_ctc=nan, loss=41.2, grad_norm=80.1, loss_scale=6.554e+04
[node] 2026-03-01 10:00:30,1 (trainer:691) WARNING: The grad norm is nan. Skipping updating the model.
[node] 2026-03-01 10:01:00,1 (trainer:754) INFO: 2epoch:train:101-200batch: iter_time=0.001, loss=40.0, grad_norm=78.0, loss_scale=3.277e+04
"""
TRAINER = "{'loss': 3.1, 'grad_norm': 2.2, 'learning_rate': 1e-04, 'epoch': 0.5}\n{'loss': 0.0, 'grad_norm': nan, 'learning_rate': 1e-04, 'epoch': 1.0}\n"
LIGHTNING = "Epoch 1:  40%|████   | 4/10 [00:01<00:02, 3it/s, v_num=0, train_loss=0.42]\rEpoch 1:  50%|█████  | 5/10 [00:01<00:02, 3it/s, v_num=0, train_loss=nan.0]\n"
STATE = json.dumps(
    {
        "log_history": [
            {"epoch": 0.5, "grad_norm": 2.2, "loss": 3.1},
            {"epoch": 1.0, "grad_norm": float("nan"), "loss": 0.0},
        ]
    },
    indent=2,
)


@pytest.mark.parametrize(
    ("name", "text", "phrases"),
    [
        (
            "a.log",
            FAIRSEQ,
            [
                "fairseq. The run has failed",
                "Last at update 22000",
                "halves 13 times",
                "likely the -inf that masks",
                "-- fairseq-train",
            ],
        ),
        (
            "log-train",
            ICEFALL,
            ["icefall. The run has failed", "Last at epoch 3, batch 50", "From epoch 3, batch 100", "ends at 7.45e-09"],
        ),
        ("train.log", ESPNET, ["ESPnet. It shows no lasting failure", "Last at epoch 2, batch 200", "normal skips"]),
        ("out.txt", TRAINER, ["has failed", "Last at epoch 0.5", "logs a NaN loss as 0"]),
        ("trainer_state.json", STATE, ["has failed", "Last at epoch 0.5"]),
        ("slurm-1.out", LIGHTNING, ["Lightning. The run has failed", "Last at epoch 1, batch 4"]),
    ],
)
def test_a_log_gives_its_last_healthy_update_and_what_it_cannot_tell(cli, tmp_path, name, text, phrases):
    (tmp_path / name).write_text(text)
    words = " ".join(cli("explain", tmp_path / name).split())
    assert [phrase for phrase in (*phrases, "A log cannot tell", "nanbench watch") if phrase not in words] == []
    assert json.loads(cli("explain", tmp_path / name, "--json"), parse_constant=pytest.fail)["points"]


LOGS = Path(__file__).with_name("logs")


def reading(cli, path):
    found = json.loads(cli("explain", path, "--json"))
    return found["trainer"], found["verdict"]


@pytest.mark.parametrize(
    ("name", "trainer", "verdict", "facts"),
    [
        ("fairseq_without_timestamps.log", "fairseq", "failed", ["update 4800 (line 4)", "14 update(s) since"]),
        ("espnet_every_update_skipped.log", "ESPnet", "failed", ["batch 40 (line 2)", "60 update(s)", "backward"]),
        ("espnet_ctc_nan_samples.log", "ESPnet", "no_failure", ["longer than their subsampled input"]),
        ("trainer_state.json", "the Trainer", "failed", ["not finite from step 400", "From step 800", "No checkpoint"]),
        ("wenet_ctc_inf.log", "WeNet", "no_failure", ["batch 1100; epoch 0, batch 1300", "CTC alone"]),
        ("deepspeed_overflow.log", "DeepSpeed", "failed", ["18 update(s) from the start", "ends at 1."]),
        ("megatron_nan_norm.log", "Megatron", "failed", ["Last at iteration 2103", "From iteration 2104", "weights"]),
    ],
)
def test_each_trainers_log_gets_its_reading(cli, name, trainer, verdict, facts):
    words = " ".join(cli("explain", LOGS / name).split())
    assert reading(cli, LOGS / name) == (trainer, verdict) and [fact for fact in facts if fact not in words] == []


@pytest.mark.parametrize(
    ("name", "trainer", "verdict", "last_healthy"),
    [
        ("coqui_blocks", "a training script", "failed", "step 88100"),
        ("apex_step_before_loss", "a training script", "failed", "step 30501"),
        ("funasr_every_update_skipped", "a training script", "cannot_tell", None),
        ("fairseq_scale_printed_as_zero", "fairseq", "failed", "update 300"),
    ],
)
def test_a_log_is_read_by_its_shape(cli, name, trainer, verdict, last_healthy):
    found = json.loads(cli("explain", LOGS / f"{name}.log", "--json"))
    assert (found["trainer"], found["verdict"]) == (trainer, verdict)
    assert (found["last_healthy"] or {}).get("place") == last_healthy


@pytest.mark.libraries
def test_tensorboards_event_files_are_a_log(cli, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as board:
        for step in range(1, 9):
            board.add_scalar("Loss/train", 3 / step if step < 6 else float("nan"), step)
            board.add_text("notes", "a text is passed over", step)
    for given in (tmp_path, *tmp_path.iterdir()):
        found = json.loads(cli("explain", given, "--json"))
        assert (found["verdict"], found["last_healthy"]["place"]) == ("failed", "step 5")


def lines(form, *values):
    return "".join(
        form.format(value, number=number, update=100 * number) + "\n" for number, value in enumerate(values, 1)
    )


STEP = "{{'loss': {0[0]}, 'grad_norm': {0[1]}, 'learning_rate': 1e-05, 'epoch': {number}}}"
FINE = lines(STEP, *[(2, 1.5)] * 6)
UPDATES = lines(
    "| INFO | train_inner | epoch 001: 1 / 9 loss={}, num_updates={update}, gnorm=1.2, loss_scale=128", 3, 2, 2
)
OVERFLOW = "NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {}"
BATCHES = "[n] (trainer:1) INFO: 1epoch:train:{}batch: loss=4.0, backward_time=0.1, optim_step_time=0.04\n"
SKIPPED = "[n] (trainer:1) WARNING: The grad norm is nan. Skipping updating the model.\n"
RANK = "INFO [train.py:1] ({0[0]}/2) Epoch 1, batch {number}, loss[loss={0[1]}, over 9 frames. ], grad_scale: 16.0"
BRAIN = "epoch: {number}, lr: 1e-04 - train loss: 7.2e-01 - valid loss: {}, valid WER: 9.1"
BAR = "Epoch 0:  4%|▍| {number}/99 [00:01<00:02, 3it/s, v_num=0, {}]"
CASES = {
    "converged": ("no_failure", FINE + lines(STEP, (0.0001, 0.003), (0.0, 0.002), (0.0, 0.001))),
    "converged, with no norm": ("no_failure", lines("{{'loss': {}, 'epoch': {number}}}", 1, 0.001, 0.0, 0.0)),
    "suddenly zero": ("failed", lines("{{'loss': {}, 'epoch': {number}}}", 3, 2, 0.0, 0.0)),
    "quoted": ("failed", lines(STEP, ("'3.1'", "'2'"), ("'0'", "'nan'"))),
    "the scaler's first skips": ("cannot_tell", lines(STEP, *[(3, "inf")] * 5)),
    "one skip at the end": ("no_failure", FINE + lines(STEP, (2, "nan"))),
    "only skips at the end": ("failed", FINE + lines(STEP, *[(2, "nan")] * 5)),
    "an evaluation": ("failed", FINE + "{'eval_loss': nan, 'eval_wer': 1.0, 'epoch': 20}"),
    "anomaly mode": ("failed", FINE + "RuntimeError: Function 'LogBackward0' returned nan values in its 0th output."),
    "another error": ("cannot_tell", FINE + "torch.OutOfMemoryError: CUDA out of memory."),
    "requeued": ("no_failure", UPDATES + "FloatingPointError: Minimum loss scale reached (0.0001).\n" + UPDATES),
    "one skip on 32 ranks": ("no_failure", UPDATES + lines("{number}: " + OVERFLOW, *[64] * 32)),
    "a falling scale": ("cannot_tell", UPDATES + lines(OVERFLOW, 64, 32, 16, 8, 4)),
    "fairseq's --amp": (
        "failed",
        UPDATES + lines("AMP: overflow detected, setting scale to to {}", *(2.0**-n for n in range(9))),
    ),
    "fairseq's bar": (
        "failed",
        lines("epoch 001:  2%|▏| 1/9 [00:01<00:09, 1it/s, loss={}, num_updates={update}]", 3, "nan"),
    ),
    "fairseq's validation": (
        "failed",
        UPDATES + '{"epoch": 1, "dev_other_loss": "nan", "dev_other_num_updates": "300"}',
    ),
    "most of ESPnet's updates": ("failed", BATCHES.format("1-300") + 285 * SKIPPED + BATCHES.format("301-600")),
    "ESPnet's validation": ("failed", BATCHES.format("1-300") + "1epoch results: [train] loss=4.0, [valid] loss=nan"),
    "one rank": ("failed", lines(RANK, (0, 1), (1, 1), (1, "nan"), (0, 1), (1, "nan"), (0, 1))),
    "SpeechBrain": ("no_failure", lines(BRAIN, 1, 0.9)),
    "SpeechBrain's validation": ("failed", lines(BRAIN, 1, "nan")),
    "Lightning, converged": ("no_failure", lines(BAR, "loss_step=0.002", "loss_step=0.000")),
    "Lightning's validation": ("failed", lines(BAR, "loss_step=0.2", "loss_step=0.2, val_loss=nan.0")),
    "a table": ("failed", "epoch,loss_step,step\n0,0.5,0\n0,nan,1\n"),
    "a spreadsheet's": ("no_failure", "My run\n\nStep;Loss\n1;0,5\n2;0,4\n"),
    "plain": ("failed", lines("Step {number} | Loss: {}", 2.5, 2.1, "NaN", "NaN")),
    "plain, held out": ("failed", lines("epoch {number} train_loss=0.5 val_loss={}", 0.6, "nan")),
    "plain, blown up": ("failed", lines("iter {number} loss {}", 3, 2, 2, 900, 4e4, 1e7)),
    "a later term": ("failed", lines("step {number} ctc_loss=2 att={0} loss_total=1", 1, 1, "nan", "nan")),
    "an unused term": ("no_failure", lines("step {number} loss_att=nan loss={}", 3, 2, 1)),
    "two losses in a bar": ("failed", lines(BAR, *["d_loss=1, g_loss=2"] * 3, *["d_loss=1, g_loss=nan"] * 2)),
    "null": ("failed", lines('{{"step": {number}, "loss": {}}}', 3, 2, "null", "null")),
    "a summary": ("failed", lines("step {number} loss {}", 3, 2, 1, "nan", "nan") + "Done at step 5. Final loss: 0.7"),
    "its own words": ("failed", lines("step {number} loss {}", 3, 2, 1) + "Loss is nan, stopping training"),
    "settings": ("no_failure", "aux_loss: 0.001\nbest val loss: inf\n" + lines("step {number} loss {}", 3, 2, 1)),
    "a second stage": (
        "no_failure",
        lines("step {number} loss {}", 3, 1, 0.3, 0.3, 0.3, 20, 17, 15, 11, 9, 8, 8, 7, 7, 7),
    ),
    "empty fields": ("failed", "step,loss,lr\n1,3,0.1\n2,2,0.1\n3,,0.1\n4,,0.1\n"),
    "empty fields, after an earlier one": ("failed", "step,loss,lr\n1,3,1\n2,,1\n3,2,1\n4,2,1\n5,,1\n6,,1\n7,,1\n"),
    "a loss in every other row": ("no_failure", "step,loss,lr\n1,,1\n2,3,1\n3,,1\n4,2,1\n5,,1\n"),
    "a JSON array": ("failed", json.dumps([{"step": step, "loss": 2 if step < 3 else None} for step in range(6)])),
    "fields that are logged apart": ("no_failure", "step,loss,val_loss,lr\n1,,,0.1\n1,3,,\n1,,3,\n2,2,,\n3,,,0.1\n"),
    "ESPnet, accumulating": (
        "failed",
        "accum_grad: 4\n" + BATCHES.format("1-400") + 73 * SKIPPED + BATCHES.format("401-800"),
    ),
    "ESPnet, perhaps accumulating": ("cannot_tell", BATCHES.format("1-400") + 73 * SKIPPED + BATCHES.format("401-800")),
    "ESPnet 3": (
        "failed",
        lines(BAR, "train_loss=2", "train_loss=1") + lines("NaN loss in batch {}, skipping", *range(79)),
    ),
    "SpeechBrain's gradients": (
        "failed",
        lines(BRAIN, 1) + 500 * "Gradients fc.weight contain NaN or Inf. Setting to None.\n",
    ),
    "plain, healthy": ("no_failure", lines("iter {number} loss {} (information gain)", 3, 2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_failure_is_said_only_where_the_log_shows_it(cli, tmp_path, name):
    (tmp_path / "log").write_text(CASES[name][1])
    assert reading(cli, tmp_path / "log")[1] == CASES[name][0]


@pytest.mark.parametrize(
    "stored",
    [
        lambda log: log + " 10%|██".encode()[:-1],
        lambda log: b"ref: caf\xe9\n" + log,
        lambda log: bytes(4096) + log,
        lambda log: log.decode().encode("utf-16"),
        lambda log: gzip.compress(log[:20]) + gzip.compress(log[20:]),
        lambda log: gzip.compress(log)[:-8],
        lambda log: b" 1%| | 1/99\r" * 2_100_000 + log,
    ],
)
def test_a_log_is_read_however_it_was_left(cli, tmp_path, stored):
    (tmp_path / "log.json").write_bytes(stored(TRAINER.encode()))
    assert reading(cli, tmp_path / "log.json") == ("the Trainer", "failed")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0\1\x89PNG", "no training log"),
        (b"", "no training log"),
        (b"\x1f\x8bno", "damaged gzip"),
        (None, "limit of 200 MB"),
    ],
)
def test_a_binary_unknown_or_huge_log_gets_one_message(cli, tmp_path, content, message):
    (path := tmp_path / "train.log").write_bytes(content or b"")
    if content is None:
        os.truncate(path, 200 * 2**20 + 1)
    assert message in (error := cli("explain", path, fails=True)) and error.count("\n") == 1


def test_the_limit_holds_for_what_a_gzip_file_unpacks_to(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(log_text, "MAX_LOG_BYTES", 2**20)
    (tmp_path / "log.gz").write_bytes(gzip.compress(bytes(2**20) + b"loss 1"))
    assert "limit of 1 MB" in cli("explain", tmp_path / "log.gz", fails=True)


def inspected(cli, path):
    found = json.loads(cli("explain", path, "--json"))
    return found["tensors"], [each["name"] for each in found["spoilt"]], len(found["unread"])


NAN = torch.tensor([1, torch.nan])


@pytest.mark.parametrize(
    "tensor",
    [
        torch.complex(NAN, NAN),
        NAN.to(torch.float8_e4m3fn),
        NAN.double(),
        torch.nn.Buffer(NAN.clone()),
        torch.nn.Parameter(NAN),
    ],
)
@pytest.mark.parametrize("name", ["last.pth.tar", "no-ending"])
def test_a_nan_is_found_in_every_kind_of_tensor(cli, tmp_path, tensor, name):
    torch.save({"good": torch.ones(2), "bad": tensor}, tmp_path / name)
    assert inspected(cli, tmp_path / name) == (2, ["bad"], 0)


def test_lightnings_own_infinity_is_no_fault_and_what_is_not_read_is_not_called_finite(cli, tmp_path):
    stored = {
        "state_dict": {"a": torch.ones(2)},
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(torch.inf)}},
    }
    torch.save(stored, tmp_path / "a.ckpt")
    torch.save(stored | {"mean": NAN.numpy()}, tmp_path / "b.ckpt")
    assert ["Go on from it" in cli("explain", tmp_path / name) for name in ("a.ckpt", "b.ckpt")] == [True, False]


@pytest.mark.parametrize("owner", ["state_dict", "callbacks"])
@pytest.mark.parametrize("name", ["loss_weight", "best_score"])
def test_no_nan_is_passed_over_for_its_name(cli, tmp_path, owner, name):
    torch.save({"weight": torch.ones(2), owner: {name: torch.tensor(torch.nan)}}, tmp_path / "last.ckpt")
    assert "Go on from it" not in cli("explain", tmp_path / "last.ckpt")


@pytest.mark.parametrize("given", [".", "model-00001-of-00002.bin", "model.bin.index.json"])
def test_every_shard_is_read_and_a_missing_one_is_named(cli, tmp_path, given):
    shards = {"a": "model-00001-of-00002.bin", "b": "model-00002-of-00002.bin"}
    (tmp_path / "model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.save({"a": torch.ones(2)}, tmp_path / shards["a"])
    assert inspected(cli, tmp_path / given) == (1, [], 1) and "Go on from it" not in cli("explain", tmp_path / given)
    torch.save({"b": NAN}, tmp_path / shards["b"])
    assert inspected(cli, tmp_path / given) == (2, [f"{shards['b']}: b"], 0)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoints_spoilt_tensors_are_named_and_its_code_is_not_run(cli, tmp_path, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].running_var[0] = torch.nan
    state = defaultdict(dict, {0: {"exp_avg_sq": torch.tensor([torch.inf, 1], dtype=torch.bfloat16)}})
    stored = {
        "model": model.state_dict(),
        "optimizer": {"state": state},
        "args": argparse.Namespace(lr=1),
        "extra": Trap(tmp_path / "ran"),
    }
    torch.save(
        stored | {"mask": torch.tensor([-torch.inf])}, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped
    )
    words = cli("explain", tmp_path / "last.pt")
    assert "3 of 8" in words and "model.1.running_var: 1 NaN and 0 Inf of 2" in words and "may be a mask" in words
    assert (
        "optimizer states (1)\n    optimizer.state.0.exp_avg_sq: 0 NaN and 1 Inf" in words
        and not (tmp_path / "ran").exists()
    )


@pytest.mark.libraries
def test_safetensors_are_read_as_their_library_writes_them_and_a_cut_file_is_refused(cli, tmp_path):
    from safetensors.torch import save_file

    path = tmp_path / "model.safetensors"
    save_file(
        {"count": torch.arange(3), "good": torch.ones(5), "bad": torch.tensor([1, torch.nan, 2]).half()},
        path,
        {"a": "b"},
    )
    assert "1 of 2" in (words := cli("explain", path)) and "bad: 1 NaN and 0 Inf of 3" in words
    os.truncate(path, path.stat().st_size - 4)
    assert "damaged" in cli("explain", path, fails=True)


def test_a_pasted_trainer_state_reads_as_the_file_does(cli, tmp_path):
    clean = Path(__file__).with_name("logs") / "trainer_state.json"
    (pasted := tmp_path / "state.txt").write_text(f"My run:\n```json\n{clean.read_text()}\n```\n")
    assert cli("explain", pasted, "--json") == cli("explain", clean, "--json")
