"""A module for each trainer's log. Where two can read a line, the earlier one is meant."""

from nanbench.explain.trainers import (
    deepspeed,
    espnet,
    fairseq,
    hugging_face,
    icefall,
    lightning,
    megatron,
    plain,
    speechbrain,
    wenet,
)

TRAINERS = [
    each.TRAINER
    for each in (fairseq, espnet, icefall, wenet, megatron, hugging_face, lightning, speechbrain, deepspeed)
]
PLAIN = plain.TRAINER
