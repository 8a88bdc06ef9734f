import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nanbench.bench.analysis.memory import Memory
from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.measuring.dry_run import dry_run, fake_copy
from nanbench.bench.measuring.memory import check_method, count_stages
from nanbench.bench.measuring.samples import untrained_model


def test_a_dry_run_counts_the_bytes_and_the_arithmetic_of_a_real_one():
    model = nn.Linear(1024, 512, bias=False)
    with FlopCounterMode(display=False) as real:
        model(torch.ones(256, 1024)).sum().backward()
    with dry_run(torch.device("cpu")) as run:
        fake_copy(model.requires_grad_(), run)(torch.ones(256, 1024)).sum().backward()
    weights_and_gradient, inputs = 2 * 4 * 1024 * 512, 4 * 256 * 1024
    assert run.flops == real.get_total_flops()
    assert run.peak_bytes == pytest.approx(weights_and_gradient + inputs, rel=0.01)


@pytest.mark.parametrize("recipe", ["avec_av", "mirgan"])
@pytest.mark.slow
def test_the_count_is_near_the_profilers_peak(recipe):
    assert check_method(RunSpec.of(recipe, size="quick")).ratio == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_on_fake_cuda_half_precision_takes_less_and_scores_in_fp32_take_some_of_that_back(tmp_path):
    """In a process of its own, as faking a card changes torch."""
    command = ["memory", "w2v2_conformer", "--size", "main", "--set", "batches.seconds=64", "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "nanbench", *command], check=True)
    size = Memory.read(tmp_path / "memory.json").gigabytes
    assert size("reported", "fp16") < size("fixed", "fp16") < size("fixed", "fp32") == size("reported", "fp32")


@pytest.mark.slow
def test_accumulating_saves_mirgans_memory():
    def peak(count):
        spec = RunSpec.of("mirgan", size="quick", overrides={"batches.seconds": 32, "batches.accumulate": count})
        return next(count_stages(spec, untrained_model(spec), torch.device("cpu"), most=count)).peak_bytes

    batch_bytes = 32 * (25 * 96 * 96 + 4 * 16000)  # which beside so small a model are not small
    assert peak(4) - 3 * batch_bytes < 1.1 * peak(1)
