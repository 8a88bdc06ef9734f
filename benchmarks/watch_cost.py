"""`nanbench watch`: what it adds to a healthy update, its memory, and its answers beside other tools'. Run alone."""

import argparse
import inspect
import json
import re
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import median

import field
import torch
from keeping import keep
from torch import nn

SCRIPTS = Path(__file__).resolve().with_name("scripts")


def conformer(clips=8):
    """On clips of 75 frames."""
    import torchaudio

    model = nn.ModuleList([torchaudio.models.Conformer(112, 4, 448, 4, 15, 0.1), nn.Linear(112, 29)])
    frames, lengths, letters = torch.randn(clips, 75, 112), torch.full((clips,), 75), torch.randint(1, 29, (clips, 20))

    def loss():
        log_probs = model[1](model[0](frames, lengths)[0]).log_softmax(-1).transpose(0, 1)
        return nn.functional.ctc_loss(log_probs, letters, lengths, torch.full((clips,), 20))

    return model, loss


def wav2vec2_base():
    """Its architecture with random weights, on 2 clips of 3 s."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC(Wav2Vec2Config(layerdrop=0))
    sound, letters = torch.randn(2, 48_000), torch.randint(1, 29, (2, 20))
    return model, lambda: model(sound, labels=letters).loss


class Switch:
    """Puts the watch into torch and takes it out again, so that both sides time one model in one process."""

    def __init__(self, folder: Path) -> None:
        from nanbench.findings.finding import Findings
        from nanbench.monitor.hooks import install

        places = [
            (nn.Module, "__call__"),
            (nn.Module, "zero_grad"),
            (torch.optim.Optimizer, "zero_grad"),
            (nn.utils, "clip_grad_norm_"),
        ]
        self._off = [(*place, getattr(*place)) for place in places]
        Findings().write(folder / "findings.json")
        self.recorder = install(folder / "findings.json", False, False)
        self._on = [(*place, getattr(*place)) for place in places]

    def seconds(self, update, *, on: bool) -> float:
        for owner, name, value in self._on if on else self._off:
            setattr(owner, name, value)
        with self.recorder.switched(on=on):
            started = time.perf_counter()
            update()
            return time.perf_counter() - started


def updating(make):
    model, loss = make()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5)

    def update():
        optimiser.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()

    return update, sum(weight.numel() for weight in model.parameters())


def cost_table(switch: Switch, rounds: int) -> list[list[str]]:
    from nanbench.bench.analysis.speed import median_interval

    lines = [["model", "parameters", "rounds", "an update, ms", "added by the watch (95% interval)"]]
    for make, count in ((conformer, 10 * rounds), (wav2vec2_base, rounds)):
        update, parameters = updating(make)
        pairs = [
            {on: switch.seconds(update, on=on) for on in ((True, False), (False, True))[turn % 2]}
            for turn in range(count + 2)
        ][2:]
        added = [ratio - 1 for ratio in median_interval([pair[True] / pair[False] for pair in pairs])]
        bare = 1000 * median(pair[False] for pair in pairs)
        lines.append(
            [
                make.__name__,
                f"{parameters / 1e6:.1f}M",
                str(count),
                f"{bare:.0f}",
                "{:.1%} ({:.1%} to {:.1%})".format(*added),
            ]
        )
    return lines


def memory_line(steps: int) -> str:
    update, sizes = updating(lambda: conformer(clips=1))[0], {}
    for step in range(1, steps + 1):
        update()
        if step in (steps // 10, steps):
            sizes[step] = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
    held = ", and ".join(f"{size:.0f} MB after {step:,} updates" for step, size in sizes.items())
    return f"The watched Conformer held {held}."


def with_anomaly_mode(folder: Path) -> None:
    torch.autograd.set_detect_anomaly(True)


def with_hugging_face(folder: Path) -> None:
    """Attached to each outermost module at its first call. The module that it names is credited with all the lines of
    its `forward`, and with each line that led to its call."""
    from transformers.debug_utils import DebugUnderflowOverflow

    seen = set()

    def attach(module, inputs):
        if module not in seen:
            seen.update(module.modules())
            DebugUnderflowOverflow(module)

    def name_lines(kind, error, trace):
        if "inf/nan detected" in str(error):
            module = list(traceback.walk_tb(trace))[-1][0].f_locals["module"]
            lines, first = inspect.getsourcelines(type(module).forward)
            own = [f"{inspect.getfile(type(module).forward)}:{first + at}" for at in range(len(lines))]
            callers = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(trace)]
            print("ALARM", *own, *callers, file=sys.stderr)

    nn.modules.module.register_module_forward_pre_hook(attach)
    sys.excepthook = name_lines


def blamed_lines(tool: str, script: Path, folder: Path) -> list[str] | None:
    """None for no alarm."""
    if tool == "nanbench watch":
        return [finding["location"] for finding in field.run(script, folder).findings[:1]] or None
    if tool == "detect_anomaly":
        printed = field.run(script, folder, with_anomaly_mode).err
        forward = printed.partition("Traceback of forward call")[2].partition("Triggered internally")[0]
        lines = re.findall(rf'"{re.escape(str(script))}", line (\d+)', forward)
        return [f"{script}:{line}" for line in lines[-1:]] if "returned nan values" in printed else None
    printed = field.run(script, folder, with_hugging_face).err
    return printed.partition("ALARM")[2].split() if "ALARM" in printed else None


def answer_table(folder: Path) -> list[list[str]]:
    tools, scripts = (
        ("nanbench watch", "detect_anomaly", "DebugUnderflowOverflow"),
        json.loads((SCRIPTS / "index.json").read_text()),
    )
    lines = [["tool", "right line", "wrong place", "missed", "false alarms"]]
    for tool in tools:
        found = [
            (field.born_line(path), blamed_lines(tool, path, folder / tool))
            for path in (SCRIPTS / f"{name}.py" for name in scripts)
        ]
        faults, healthy = (
            [(born, blamed) for born, blamed in found if born],
            [blamed for born, blamed in found if not born],
        )
        right, missed = (
            sum(born in (blamed or ()) for born, blamed in faults),
            sum(blamed is None for _, blamed in faults),
        )
        alarms = f"{sum(blamed is not None for blamed in healthy)} of {len(healthy)}"
        lines.append([tool, f"{right} of {len(faults)}", str(len(faults) - right - missed), str(missed), alarms])
    return lines


def first_finding(folder: Path) -> str:
    """As the watch prints it, for the README."""
    from nanbench.findings.finding import FINDINGS_FILE, Findings

    field.run(SCRIPTS / "wrapped_autocast.py", folder)
    return str(Findings.read(folder / FINDINGS_FILE).findings[0]).replace(f"{SCRIPTS.parents[1]}/", "")


def main() -> None:
    from nanbench.bench.runtime import machine

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["answers", "cost", "memory"])
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if "answers" in options.parts:
            keep("watch-answers", answer_table(Path(scratch)))
            keep("watch-report", [], printed=first_finding(Path(scratch)))
        switch = Switch(Path(scratch))
        if "memory" in options.parts:
            keep("watch-memory", [], memory_line(2000))
        if "cost" in options.parts:
            machine.keep_freed_memory()  # as a GPU's allocator does; page faults would drown the difference
            keep("watch-cost", cost_table(switch, options.rounds))
        assert not switch.recorder.broken
        switch.recorder.broken = True  # its folder is about to go


if __name__ == "__main__":
    main()
