"""Seeing how the process ends: by itself, by an exception, or by a launcher that catches one and exits."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from nanbench.capture import events
from nanbench.capture.recorder import Recorder
from nanbench.capture.tape import Output, Tape
from nanbench.torch_compat.loaders import LOADER_FILE
from nanbench.torch_compat.patches import patch
from nanbench.tracing.calls import is_real_or_complex
from nanbench.tracing.exceptions import DEVICE_ASSERTION, may_be_numerical, tensors_by_frame

_ON_THE_DEVICE = (
    "an assertion on the GPU has ended this process's use of it, so the step cannot be run again. A NaN that reaches "
    "binary_cross_entropy or multinomial does that. To have it traced, run on a CPU with --emulate."
)


def follow_exit(recorder: Recorder, stack: ExitStack, at_exit: Callable[[], None]) -> None:
    print_exception = sys.excepthook

    def on_exception(kind: Any, error: BaseException, traceback: Any) -> None:
        end_by(recorder, error)
        print_exception(kind, error, traceback)

    def leave(status: Any = None, /) -> NoReturn:
        if status:
            end_by(recorder, sys.exc_info()[1])
        raise SystemExit(status)

    def after_fork() -> None:
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code.co_filename == LOADER_FILE:  # a loader's worker has nothing to watch
                recorder.stop()
            frame = frame.f_back

    patch(stack, sys, "excepthook", on_exception)
    patch(stack, sys, "exit", leave)
    atexit.register(at_exit)
    stack.callback(atexit.unregister, at_exit)
    os.register_at_fork(after_in_child=after_fork)


def end_by(recorder: Recorder, error: BaseException | None) -> None:
    """Tells the monitor of an exception that ends the run."""
    if error is None or not recorder.is_listening:
        return
    with recorder.switched(on=False):
        if DEVICE_ASSERTION in str(error):
            recorder.safely(recorder.monitor.note, _ON_THE_DEVICE)
            recorder.stop()
        else:
            recorder.send(events.Exit(error, recorder.safely(_suspect, recorder.tape, error)))


def _suspect(tape: Tape, error: BaseException) -> Output | None:
    """The exception may be the script's own assertion about a value that a model made."""
    if not may_be_numerical(error):
        return None
    held = (each for tensors in tensors_by_frame(error) for each in tensors if is_real_or_complex(each))
    return next(filter(None, (tape.maker(each) for each in held if not each.isfinite().all())), None)
