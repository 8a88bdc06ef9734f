"""Starting the full watch in this process, for the command and for `nanbench.watch`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any

from nanbench.capture.exits import end_by, follow_exit
from nanbench.capture.hooks import Hooks
from nanbench.capture.ranks import own_rank
from nanbench.capture.recorder import Recorder
from nanbench.capture.tape import Tape
from nanbench.diagnosis.incidents import INCIDENTS
from nanbench.errors import require_known
from nanbench.findings.folders import claim
from nanbench.findings.ledger import Findings
from nanbench.findings.reporting import Reporter
from nanbench.monitor.launching import Options
from nanbench.monitor.monitor import Monitor
from nanbench.monitor.outlets import Setup
from nanbench.precision.as_gpu import as_gpu
from nanbench.torch_compat.patches import what_torch_lacks

_running: list["RunningWatch"] = []


class RunningWatch:
    """The watch runs until `end()`, the end of a `with` block, or the end of the process."""

    def __init__(self, options: Options, lock: int | None = None) -> None:
        self.path = Path(options.path)
        self._lock = lock
        self._stack = ExitStack()
        self._reporter = Reporter(self.path, stops=options.stop)
        self._watching: tuple[Monitor, Recorder] | None = None
        _running.append(self)
        lack = what_torch_lacks()
        if lack:
            self._reporter.note(f"{lack}, so the watch keeps out of this run.")
            return
        board = self._board(options.tensorboard) if options.tensorboard else None
        incidents = self.path.with_name(INCIDENTS)
        setup = Setup(self._reporter, incidents, mends=options.mend, is_emulated=bool(options.emulate), board=board)
        tape = Tape()
        monitor = Monitor(setup, tape)
        recorder = Recorder(monitor, tape)
        self._watching = monitor, recorder
        if options.emulate:
            self._stack.enter_context(as_gpu(options.emulate))
        Hooks(recorder, self._stack).install()
        follow_exit(recorder, self._stack, self._at_exit)

    @property
    def findings(self) -> Findings:
        """These are the findings so far. Print them to read them."""
        return Findings.read(self.path)

    def end(self) -> None:
        """Writes the report, and takes the watch out of torch. A remedy that was applied stays on its model."""
        if self not in _running:
            return
        _running.remove(self)
        self._finish()
        self._stack.close()
        if self._lock is not None:
            os.close(self._lock)

    def __enter__(self) -> "RunningWatch":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._watching and isinstance(error, Exception):
            end_by(self._watching[1], error)
        self.end()

    def _finish(self) -> None:
        if self._watching:
            monitor, recorder = self._watching
            if recorder.is_listening:
                with recorder.switched(on=False):
                    recorder.safely(monitor.finish)
            recorder.stop()

    def _at_exit(self) -> None:
        self._finish()
        self._reporter.exit_if_it_must_fail()

    def _board(self, folder: str) -> Callable[[str, float, int], None]:
        """The writer is made at the first point, so a process that does not train leaves no file."""
        writers: list[Any] = []

        def write(name: str, value: float, step: int) -> None:
            if own_rank():
                return
            if not writers:
                writers.append(self._open_board(folder))
            if writers[0]:
                writers[0].add_scalar(f"nanbench/{name}", value, step)
                writers[0].flush()

        return write

    def _open_board(self, folder: str) -> Any:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            self._reporter.note('--tensorboard writes nothing, as the package "tensorboard" is not installed.')
            return None
        return self._stack.enter_context(SummaryWriter(folder))


def watch(
    out: str | os.PathLike[str] = "nanbench-watch",
    *,
    mend: bool = False,
    stop: bool = False,
    emulate: str | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
) -> RunningWatch:
    """Starts what `nanbench watch` does, with its options, in this process. It ends a watch that is running."""
    if emulate is not None:
        require_known("precision to emulate", emulate, ("fp16", "bf16"))
    while _running:
        _running[-1].end()
    claimed = claim(Path(out))
    board = None if tensorboard is None else str(Path(tensorboard).absolute())
    return RunningWatch(Options(str(claimed.findings), mend, stop, emulate, board), claimed.lock)
