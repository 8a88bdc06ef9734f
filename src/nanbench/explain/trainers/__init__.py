"""A module for each trainer's log. Where two can read a line, the earlier one is meant."""

from nanbench.explain.trainers import (
    any_script,
    deepspeed,
    espnet,
    fairseq,
    hugging_face,
    icefall,
    lightning,
    megatron,
    speechbrain,
    wenet,
)

TRAINERS = [
    each.TRAINER
    for each in (fairseq, espnet, icefall, wenet, megatron, hugging_face, lightning, speechbrain, deepspeed)
]
ANY_SCRIPT = any_script.TRAINER
