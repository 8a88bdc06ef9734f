"""A NaN outside the backward pass is a failure only if the script does not handle it."""

import pytest
from watched_loops import found, loop

SETUP = "model[2].register_forward_hook(lambda _, __, y: y if model.training else {output})"
TRAIN = "model.train()(x).square().mean().backward()\noptimiser.step()\nwith torch.no_grad(): "
ROW = "y / (torch.arange(6) != 2)[:, None] * 0"


@pytest.mark.parametrize(
    ("output", "use", "count"),
    [
        (ROW, "model.eval()(x).argmax()", 1),
        (ROW, "model.eval()(x).mean().item()", 1),
        (ROW, "model.eval()(x).nan_to_num().mean().item()", 0),
        ("y", "model.eval()(x)[:0].mean().item()", 0),
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_a_nan_in_evaluation(tmp_path, output, use, count, late):
    run = loop(tmp_path, TRAIN + use, SETUP.format(output=output), steps=3, stop=True, late=late)[1]
    assert (found(run, "stage"), run.status) == ([("evaluation",)] * count, count)
