"""What a dead run leaves. The logs are made up, in each trainer's format."""

import argparse
import json
import os
from collections import defaultdict

import pytest
import torch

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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0\1\2", "zero bytes"),
        (b"\x89PNG", "not UTF-8"),
        (b"hello\n", "no training log of"),
        (b"", "no training log of"),
        (None, "limit of 200 MB"),
    ],
)
def test_a_binary_unknown_or_huge_log_gets_one_message(cli, tmp_path, content, message):
    (path := tmp_path / "train.log").write_bytes(content or b"")
    if content is None:
        os.truncate(path, 2**33)
    assert message in (error := cli("explain", path, fails=True)) and error.count("\n") == 1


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
