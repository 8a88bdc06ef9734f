"""What `nanbench watch` says of each script in scripts/, beside what other tools say."""

import inspect
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

import field
import torch
from keeping import keep
from torch import nn

SCRIPTS = Path(__file__).resolve().with_name("scripts")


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
        stored = field.run(script, folder).stored
        deciding = stored["verdict"]["findings"][:1] if stored["verdict"] else range(len(stored["findings"]))
        return [stored["findings"][place]["location"] for place in deciding] or None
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
    (folder / "train.py").write_text((SCRIPTS / "wrapped_autocast.py").read_text().replace("  # born", ""))
    return field.run(Path("train.py"), folder).err.strip()


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the scripts
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        keep("watch-answers", answer_table(Path(scratch)))
        keep("watch-report", [], printed=first_finding(Path(scratch)))


if __name__ == "__main__":
    main()
