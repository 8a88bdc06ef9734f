"""The shapes of real training code, on one process."""

import json

import field
import pytest
import torch
from torch import nn
from watched_loops import RUNS, found, loop, script

import nanbench


@pytest.mark.slow
@pytest.mark.oldest
def test_features_that_a_module_makes_in_the_data_set_are_data(tmp_path):
    run = field.run(RUNS / "feature_module_in_dataset.py", tmp_path)
    assert found(run, "module", "precision", "fails_in_fp32", "samples") == [("proj", "fp16", False, [5])]


def test_so_are_features_that_were_made_before_the_loop(tmp_path):
    setup = "table = torch.stack([nn.Tanh()(torch.randn(4)) * 1e6 ** (row == 2) for row in range(60)])"
    body = "with torch.autocast('cpu', torch.float16): loss = model(table[:6] + 0).float().mean()\nloss.backward()"
    assert found(loop(tmp_path, body, setup, steps=1)[1], "module", "samples") == [("0", [2])]


def test_a_loop_with_its_own_scaler_gets_the_backward_fault_at_once(tmp_path):
    run = field.run(RUNS / "skips_of_its_own.py", tmp_path)
    assert found(run, "step", "stage", "location") == [(4, "backward", field.born_line(RUNS / "skips_of_its_own.py"))]


def test_a_fault_that_a_scaler_skips_from_the_first_step_is_told_by_the_end(tmp_path):
    body = "scaler.scale((0 * model(x)).sqrt().sum()).backward()  # born\nscaler.step(optimiser)\nscaler.update()"
    born, run = loop(tmp_path, body, "scaler = torch.amp.GradScaler('cpu')", steps=4, stop=True)
    assert (found(run, "location"), run.status) == ([(born,)], 1)


def test_with_master_weights_the_names_are_the_models_own_and_the_pasted_line_works(tmp_path):
    (finding,) = field.run(path := RUNS / "pasted_line_with_master_weights.py", tmp_path).findings
    cured = field.run(path, tmp_path / "cured", None, [json.dumps(finding["cures"][0])])
    assert finding["module"] == "proj" and cured.status == 0 and "nan" not in cured.out


def test_a_trainer_that_is_a_module_is_neither_run_nor_taken_for_the_model(tmp_path):
    text = """
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
            self.{}
        def train(self, *_):
            open("begun", "a").write("x")
            with torch.autocast("cpu", torch.float16):
                loss = self.model(1e6 * torch.randn(3, 4)).float().mean()
            loss.backward()
    Trainer().train()
    """
    for number, owned in enumerate(["optimizer = torch.optim.SGD(self.parameters())", "rate = 1"]):
        (finding,) = script(folder := tmp_path / str(number), text.format(owned))[1].findings
        assert (folder / "begun").read_text() == "x" and finding["module"] == ("0", "model.0")[number]


def test_under_emulation_fairseqs_flat_optimizer_finds_its_weights(tmp_path):
    text = """
    scope = {"__name__": "fairseq.optim.fp16_optimizer", "torch": torch}
    print(eval("torch.cuda.current_device() == torch.ones(1).cuda().device.index", scope), torch.cuda.current_device())
    """
    assert script(tmp_path, text, emulate="fp16")[1].out.split() == ["True", "0"]


def test_of_two_models_a_remedy_has_its_own_models_names(tmp_path):
    setup = "class Front(nn.Sequential): pass\nfront = Front(nn.Linear(4, 4), nn.LayerNorm(4))"
    body = "with torch.autocast('cpu', torch.float16): loss = model(front(x * 1e6)).float().mean()\nloss.backward()"
    (finding,) = loop(tmp_path, body, setup, steps=1)[1].findings
    assert (finding["model"], finding["module"], finding["cures"][0]["modules"]) == ("Front", "0", ["0"])


@pytest.mark.parametrize(
    ("collate", "samples"), [("sorted(some, key=len, reverse=True)", [13]), ("[2 * each for each in some]", [])]
)
def test_a_collate_function_may_reorder_and_no_healthy_clip_is_named(tmp_path, collate, samples):
    text = f"""
    clips = [torch.randn(20 + number % 8, 4) for number in range(32)]
    clips[13][5, 0] = torch.nan
    model = nn.Sequential(nn.Linear(4, 4))
    collate = lambda some: nn.utils.rnn.pad_sequence({collate}, batch_first=True)
    for batch in torch.utils.data.DataLoader(clips, 8, collate_fn=collate):
        model(batch).square().mean().backward()
    """
    assert found(script(tmp_path, text)[1], "samples") == [(samples,)]


def test_data_parallel_is_replayed_without_its_threads(tmp_path):
    setup = """
from concurrent.futures import ThreadPoolExecutor
nn.DataParallel.forward = lambda self, x: ThreadPoolExecutor().submit(self.module, x).result()
model[2].forward = lambda x: x.abs().sub(1).log()  # born
model = nn.DataParallel(model)
"""
    born, run = loop(tmp_path, "model(x).square().mean().backward()\noptimiser.step()", setup, steps=1)
    assert found(run, "location", "module") == [(born, "2")]


def test_a_replay_that_runs_out_of_memory_is_said_to_be_that(tmp_path):
    setup = "def full(*_):\n if len(calls) > 3: raise torch.OutOfMemoryError('CUDA out of memory')\n calls.append(0)\n"
    setup += "calls = []; model.register_forward_pre_hook(full)"
    run = loop(tmp_path, "model(x / (step != 3)).square().mean().backward()\noptimiser.step()", setup, steps=4)[1]
    assert found(run, "step", "replay", "fails_in_fp32") == [(4, "could_not_run", None)] and "memory" in run.err


def test_a_long_replay_shows_its_progress(tmp_path):
    setup = "import nanbench.diagnosis.progress as progress; progress.QUIET_SECONDS = 0"
    assert "replaying step 1: pass 2" in loop(tmp_path, "model(x / 0).sum().backward()", setup, steps=1)[1].err


def test_the_commands_incident_is_private_and_replays(tmp_path):
    body = "with torch.autocast('cpu', torch.float16): loss = model(x * 1e6 ** (step == 3)).float().mean()\nloss.backward()"
    (finding,) = loop(tmp_path, body + "\noptimiser.step()", steps=4)[1].findings
    folder, model = (
        tmp_path / finding["incident"],
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1)),
    )
    report = nanbench.replay(folder, model, lambda model, x: model(x).float().mean())
    assert (report.module, report.op, report.fails_in_fp32) == (finding["module"], finding["op"], False)
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_an_lstm_in_fp16_does_not_make_a_bf16_run_an_fp16_one(tmp_path):
    setup = "import nanbench; rnn = nn.LSTM(4, 4)"
    body = "with nanbench.autocast('bf16'): loss = model(rnn(x)[0]).float().log().mean()\nloss.backward()"
    assert found(loop(tmp_path, body, setup, steps=1)[1], "precision") == [("bf16",)]


@pytest.mark.parametrize(
    "made_by", ["nn.init.ones_(table); table = table.sub(2).sqrt()", "table = torch.ones(4).sub(2).sqrt()"]
)
def test_a_nan_that_is_made_on_a_card_gets_its_line_and_is_not_called_uninitialised(tmp_path, made_by):
    setup = f"import nanbench.capture.provenance as seen; seen._is_on_host = lambda _: False\ntable = torch.empty(4)\n{made_by}  # born"
    born, run = loop(tmp_path, "model(x + table).sum().backward()", setup, steps=1)
    assert found(run, "location", "op") == [(born, "sqrt")]


def test_an_assertion_on_the_device_is_told_and_nothing_is_run_again(tmp_path):
    setup = "def dead(*_): print('called'); raise RuntimeError('CUDA error: device-side assert triggered')\nmodel.register_forward_pre_hook(dead)"
    run = loop(tmp_path, "model(x)", setup)[1]
    assert (run.out, run.status, len(run.notes)) == ("called\n", 1, 1)


@pytest.mark.parametrize(
    ("emulate", "dtype", "count"), [("fp16", torch.float16, 1), ("bf16", torch.bfloat16, 0), (None, torch.float32, 0)]
)
def test_a_gpus_script_runs_in_a_gpus_arithmetic_on_request(tmp_path, emulate, dtype, count):
    run = field.run(RUNS / "cuda_amp_script_on_cpu.py", tmp_path, emulate=emulate)
    assert run.out.split()[0] == str(dtype) and found(run, "step", "op") == [(1, "add_")] * count
    assert len(run.notes) == (emulate is None)


def test_emulation_takes_a_stray_cuda_call_and_follows_cudas_rules(tmp_path):
    text = """
    model = nn.Linear(2, 2).cuda().to("cuda:0")
    x = torch.ones(2, 2, device=torch.device("cuda")).cuda(non_blocking=True).to(0)
    with torch.cuda.amp.autocast():
        y = model(x)
        with torch.autocast(x.device.type, enabled=False):
            print(y.dtype, model(x).dtype, end=" ")
        print(y.exp().dtype, torch.cuda.amp.GradScaler().is_enabled())
    """
    run = script(tmp_path, text, emulate="fp16")[1]
    assert run.out == "torch.float16 torch.float32 torch.float32 True\n", run.err
