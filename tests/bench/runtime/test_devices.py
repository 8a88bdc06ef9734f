"""The GPU path, as far as a CPU can follow it."""

import threading
from contextlib import contextmanager
from itertools import count

import pytest
import torch

from nanbench.bench.config.schema import Gpu
from nanbench.bench.measuring import gpu_checks
from nanbench.bench.runtime import devices
from nanbench.bench.training.update import Updater
from nanbench.errors import InputError
from nanbench.precision.policy import arithmetic, dtype_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_each_cell_holds_its_own_card_and_a_third_waits_for_one(tmp_path):
    got, cards = [], ["a", "b"]

    def third():
        with devices.first_free(cards, tmp_path) as index:
            got.append(index)

    waiter = threading.Thread(target=third)
    with devices.first_free(cards, tmp_path) as first:
        with devices.first_free(cards, tmp_path) as second:
            waiter.start()
            waiter.join(0.2)
            assert (first, second, got) == (0, 1, [])
        waiter.join()
    assert got == [1]


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_and_reduced_sums_are_set_and_read_back(allowed):
    recorded = devices.set_gpu_arithmetic(Gpu(tf32=allowed, reduced_precision_sums=not allowed), CUDA)
    assert torch.backends.cudnn.allow_tf32 is recorded["tf32_convolutions"] is recorded["tf32_products"] is allowed
    assert recorded["fp16_reduced_precision_sums"] is recorded["bf16_reduced_precision_sums"] is (not allowed)
    devices.set_gpu_arithmetic(Gpu(), CUDA)


def test_a_card_without_bf16_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    with pytest.raises(InputError, match="V100 has no bf16"), arithmetic("bf16", whole_model=False, device=CUDA):
        pass


@pytest.mark.parametrize(("recipe", "key"), [("avec_ao", '"batches'), ("w2v2_conformer", '"pretraining.batches')])
def test_out_of_memory_names_the_setting_of_the_stage_in_hand(cli, small_corpus, tmp_path, monkeypatch, recipe, key):
    monkeypatch.setattr(Updater, "update", lambda *_: torch.empty(2**55))
    assert f"Halve {key}.seconds" in cli("train", recipe, "--data", small_corpus, "--out", tmp_path, fails=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_says_when_there_is_no_gpu(cli):
    assert "no GPU" in cli("check-gpu", fails=True)


@pytest.mark.slow
def test_the_gpu_checks_run_and_find_avecs_failure_alone():
    device = devices.find_device()
    found = list(gpu_checks.checks(device))
    assert [str(check) for check in found if not check.holds] == []
    failing = [check.name for check in found if check.found.startswith("not finite")]
    assert failing == ["avec_ao reported in fp16", "avec_av reported in fp16"]


def test_the_gpu_checks_catch_a_device_that_follows_other_rules(monkeypatch):
    turns = count()

    @contextmanager
    def stock_autocast_on_the_device(precision, **options):
        is_device = next(turns) % 2 == 0
        with torch.autocast("cpu", dtype_of(precision)) if is_device else arithmetic(precision, **options):
            yield

    monkeypatch.setattr(gpu_checks, "arithmetic", stock_autocast_on_the_device)
    monkeypatch.setattr(gpu_checks, "recipe_files", dict)
    failed = [str(check) for check in gpu_checks.checks(CPU) if not check.holds]
    assert "FAILED  exp in fp16: float16, inf, not float32, 1.63e+05" in failed
