"""The smallest change to the user's own source that runs the failing lines in fp32, and is tried as it is printed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from nanbench.diagnosis.edits_in_functions import LookAtBlock, edited
from nanbench.diagnosis.edits_on_tape import calls_in, widening_on_tape
from nanbench.diagnosis.replaying import Replay
from nanbench.diagnosis.reruns import Rerun, Trial
from nanbench.diagnosis.source import Block, blocks_around
from nanbench.remedies.kinds import EditSource
from nanbench.tracing.observer import Observer
from nanbench.tracing.operations import Operation

_ROUNDING = {"fp16": "half", "bf16": "bfloat16"}
_ROOM = 2  # times
Judge = Callable[[Rerun], Trial]


def lines_in_fp32(replay: Replay, rerun: Rerun, location: str | None, judge: Judge = Rerun.trial) -> EditSource | None:
    """Call it inside `replay.opened`. An installed library is no source of the user's."""
    if location is None or "-packages/" in location or rerun.precision not in _ROUNDING:
        return None
    is_on_tape = any(node.location == location for node in replay.nodes)
    found = None
    with suppress(Exception):  # a file that cannot be parsed or compiled again has no such remedy
        for block in blocks_around(location):
            # Once one passes, a longer one is better only if it leaves fp16 room, so that it lasts.
            for own_judge in (judge, _with_room(judge))[found is not None :]:
                edit = (
                    _on_tape(block, replay, rerun, own_judge) if is_on_tape else _in_function(block, rerun, own_judge)
                )
                if edit is None:
                    break
                if found or rerun.precision != "fp16":
                    return edit
                found = edit
    return found


def _with_room(judge: Judge) -> Judge:
    def judge_with_room(rerun: Rerun) -> Trial:
        peaks = [0.0]

        def note(operation: Operation) -> None:
            peaks.extend(float(each.max()) for each in operation.outputs if each.dtype == torch.float16)

        observed = Observer(note).observing(modules=False)(rerun.loss_fn)
        replace(rerun, loss_fn=observed, backward=False).trial()
        if max(peaks) < torch.finfo(torch.float16).max / _ROOM:
            return judge(rerun)
        return Trial("failed")

    return judge_with_room


def _on_tape(block: Block, replay: Replay, rerun: Rerun, judge: Judge) -> EditSource | None:
    widening = widening_on_tape(block, replay, rerun) if calls_in(block, replay) else None
    edit = block.edit(widening) if widening else None
    if not (widening and edit):
        return None
    with replay.widening(calls_in(block, replay), keeps_autocast=widening.device is None):
        return edit if judge(rerun).passed else None


def _in_function(block: Block, rerun: Rerun, judge: Judge) -> EditSource | None:
    """What follows the block may refuse fp32, as a half layer does. Then the block's result is rounded again."""
    look = LookAtBlock(block)
    widening = look.widening(rerun)
    plain = widening._replace(casts=())  # a cast of the block's own may be what the next layer needs
    for choice in (plain, widening) if widening.casts else (plain,):
        for cast_back in (None, _ROUNDING[rerun.precision]):
            edit = block.edit(choice._replace(cast_back=cast_back))
            if edit is None or look.code is None:
                break
            with edited(look.code, block, edit):
                trial = judge(rerun)
            if trial.passed:
                return edit
            if trial.failed:
                break
    return None
