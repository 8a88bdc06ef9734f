"""Python imports this at start-up under `nanbench watch`. It starts the watch when, and if, torch is imported.

The command may run another Python than nanbench's, so the package is loaded by its path.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1]
OPTIONS = json.loads(os.environ.get("NANBENCH_WATCH", "null"))


def _run(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    try:
        if "nanbench" not in sys.modules:
            _run(importlib.util.spec_from_file_location("nanbench", PACKAGE / "__init__.py"))
        starting = importlib.import_module("nanbench.monitor.starting")
        starting.RunningWatch(starting.Options(**OPTIONS["options"]))
    except Exception as error:
        print(f"nanbench: cannot watch this process, which needs Python 3.10 and torch 2.5: {error!r}", file=sys.stderr)


class _AfterImport:
    """nanbench's own modules must not be half imported when the watch starts, so importing it brings torch first."""

    def __init__(self) -> None:
        self._waiting = {"torch": _start, "nanbench": lambda: importlib.import_module("torch")}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        others = (
            finder.find_spec(name, path, target)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def then_start(module: Any) -> None:
                execute(module)
                self._waiting.pop(name, lambda: None)()

            spec.loader.exec_module = then_start
        return spec


def _say_if_nothing_was_seen() -> None:
    path = Path(OPTIONS["options"]["path"])
    if os.getpid() == OPTIONS["first_process"] and path.is_file() and not json.loads(path.read_text())["watched"]:
        print("nanbench: saw no PyTorch training in this command, so it has checked nothing.", file=sys.stderr)


sys.path[:] = [entry for entry in sys.path if Path(entry) != HERE]
if OPTIONS:
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_say_if_nothing_was_seen)
shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
if shadowed:
    _run(shadowed)
