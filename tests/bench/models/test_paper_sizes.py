import os

import pytest
import torch
from filelock import FileLock
from small_runs import batch_of, model_of

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.system import Step, Task
from nanbench.bench.training.update import Updater

# AVEC's are the paper's. The others are sums over the layers of the upstream code; ESPnet's has none to match.
SIZES = {
    "avec_ao": (Task(256), 31.5e6),
    "avec_vo": (Task(256), 40.9e6),
    "avec_av": (Task(256), 61.7e6),
    "speech2c": (Task(29, 500), 152_205_952),
    "voicebox": (Task(256, 769), 336_236_704 - 12 * 2048 * 1024),  # without the paper's twelve skips
    "w2v2_conformer": (Task(29), 175_683_712),
    "mirgan": (Task(1000), 468_721_927),
    "espnet_conformer": (Task(5000), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SIZES)
def test_a_paper_size_has_its_parameter_count_and_takes_a_step(recipe, common):
    task, count = SIZES[recipe]
    if 30 * (count or 0) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        pytest.skip("too little memory for this model with Adam's state")
    with FileLock(common / "memory.lock"):
        spec, model = RunSpec.of(recipe, size="paper"), model_of(recipe, size="paper", task=task)
        if count:
            assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(count, rel=0.01)
        before = [float(weight.detach().sum()) for weight in model.parameters()]
        step = Step(spec.config.pretraining is not None, 0)
        result = Updater(spec, model, torch.device("cpu")).update([batch_of(8000)], step, 1e-4, 0)
        changed = [float(weight.detach().sum()) != old for weight, old in zip(model.parameters(), before, strict=True)]
        assert result.failure is None and sum(changed) > len(changed) / 2
        del model
