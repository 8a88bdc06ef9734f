"""nanbench against torch's anomaly mode and Hugging Face's DebugUnderflowOverflow: culprits, false alarms and cost."""

import contextlib
import copy
import io
import re
import tempfile
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import faults
import torch
import torchaudio
from faults import Case
from keeping import keep
from timing import median_seconds
from transformers.debug_utils import DebugUnderflowOverflow

import nanbench
from nanbench.bench.runtime import machine
from nanbench.diagnosis.reruns import graph_nodes

ROUNDS = 60
SAMPLE_EVERY = 200  # the watch's default


def step(case: Case) -> None:
    with nanbench.autocast(case.precision):
        loss = case.loss_fn(case.model, case.batch)
    (loss.float() * case.loss_scale).backward()


def with_nanbench(case: Case) -> str | None:
    """Like the other two, it returns the module that is blamed, or None for no alarm."""
    return nanbench.diagnose(case.model, case.loss_fn, case.batch, case.precision, loss_scale=case.loss_scale).module


def with_anomaly_mode(case: Case) -> str | None:
    """It prints the forward traceback of a backward node. We credit it with the module in which that node was made."""
    running, made_in = [], {}

    class Nodes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            first = torch.autograd._get_sequence_nr()
            result = func(*args, **(kwargs or {}))
            made_in.update(
                dict.fromkeys(range(first, torch.autograd._get_sequence_nr()), running[-1] if running else "")
            )
            return result

    for name, module in case.model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(lambda *_: running.__delitem__(-1))
    with torch.autograd.detect_anomaly():
        with nanbench.autocast(case.precision), Nodes():
            loss = case.loss_fn(case.model, case.batch).float() * case.loss_scale
        started = []
        for node in graph_nodes(loss):
            node.register_prehook(lambda _, node=node: started.append(node._sequence_nr()))
        try:
            loss.backward()
        except RuntimeError as error:
            assert "nan values" in str(error), error
            return made_in.get(started[-1], "")
    return None


def with_hugging_face(case: Case) -> str | None:
    """It raises in the hook of the first module that has an Inf or a NaN in its weights, input or output."""
    DebugUnderflowOverflow(case.model)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            step(case)
    except ValueError as error:
        assert re.search("inf/nan detected", str(error)), error
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return next(name for name, module in case.model.named_modules() if module is frames[-1].f_locals["module"])
    return None


TOOLS = {"nanbench": with_nanbench, "detect_anomaly": with_anomaly_mode, "DebugUnderflowOverflow": with_hugging_face}


def verdicts() -> dict[str, dict[str, str]]:
    """By case and tool: right, wrong place, missed, quiet or false alarm."""
    table: dict[str, dict[str, str]] = {}
    for make in (*faults.FAULTS, *faults.HEALTHY):
        for tool, run in TOOLS.items():
            case = faults.build(make)
            with warnings.catch_warnings(action="ignore"):
                blamed = run(case)
            # A fault in the input has no module, so the first one to read it counts too.
            is_right = blamed == case.module or (case.phase == "input" and blamed == "embed")
            if case.module is None:
                verdict = "quiet" if blamed is None else "false alarm"
            else:
                verdict = "right" if is_right else "missed" if blamed is None else "wrong place"
            table.setdefault(make.__name__.replace("_", " "), {})[tool] = verdict
    return table


def healthy_update(
    tool: str, model: torch.nn.Module, optimiser: torch.optim.Optimizer, folder: str
) -> Callable[[], None]:
    """On 8 clips of 75 frames. The tools share one model, as two copies of it can differ in speed by a few percent."""
    batch = torch.randn(75, 8, 112)
    watch = nanbench.Watch(model, precision="fp32", folder=folder, sample_every=1 if tool == "sampling" else None)
    watching = tool in ("nanbench", "sampling")
    if tool == "DebugUnderflowOverflow":  # its hooks cannot be taken off
        model, optimiser = copy.deepcopy((model, optimiser))
        DebugUnderflowOverflow(model)

    def update() -> None:
        optimiser.zero_grad()
        if watching:
            watch.before(batch)
        with torch.autograd.set_detect_anomaly(tool == "detect_anomaly"):
            x = batch
            for layer in model.conformer_layers:  # with no mask, as a boolean one crashes DebugUnderflowOverflow
                x = layer(x, None)
            loss = x[..., 0].mean()
            loss.backward()
        if watching:
            watch.after(loss)
        optimiser.step()

    return update


def main() -> None:
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    table = verdicts()
    model = torchaudio.models.Conformer(112, 4, 448, 4, 15, 0.1)
    optimiser = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        seconds = median_seconds(
            {tool: healthy_update(tool, model, optimiser, folder) for tool in ("none", "sampling", *TOOLS)}, ROUNDS
        )
    seconds["nanbench"] += (seconds["sampling"] - seconds["nanbench"]) / SAMPLE_EVERY

    def count(verdict: str, total: int) -> list[str]:
        return [f"{sum(row[tool] == verdict for row in table.values())} of {total}" for tool in TOOLS]

    lines = [["case", *TOOLS], *([case, *row.values()] for case, row in table.items())]
    lines += [
        ["right culprits", *count("right", len(faults.FAULTS))],
        ["false alarms", *count("false alarm", len(faults.HEALTHY))],
    ]
    lines.append(["added to a healthy update", *(f"{seconds[tool] / seconds['none'] - 1:.1%}" for tool in TOOLS)])
    size = sum(weight.numel() for weight in model.parameters()) / 1e6
    note = (
        f"The cost is the median of {ROUNDS} rounds, for torchaudio's Conformer with {size:.1f}M parameters in fp32, "
        f"whose bare update takes {1000 * seconds['none']:.0f} ms."
    )
    keep("diagnosis", lines, note)


if __name__ == "__main__":
    main()
