"""The GPU path, as far as a CPU can follow it."""

import threading
from contextlib import contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from small_runs import trainer_of

from nanbench.bench.config.schema import Gpu
from nanbench.bench.measuring import gpu_checks
from nanbench.bench.models.conformer import TimeConvolution
from nanbench.bench.runtime import cards, devices
from nanbench.bench.runtime.products import fast_products
from nanbench.bench.runtime.ranks import Ranks
from nanbench.bench.training.update import Updater
from nanbench.errors import InputError
from nanbench.precision.policy import arithmetic, dtype_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
KNOWN = {
    "product past the limit in fp16": "float16, inf",  # 16 × 100 × 100
    "product past the limit in bf16": "bfloat16, 1.6e+05",
    "product that cancels in fp16": "float16, 0",
    "sum in fp16": "float32, 2.56e+05",
    "exp in fp16": "float32, 1.63e+05",
    "mask added in place in fp16": "float32, nan",
    "mask added in place in bf16": "float32, 0.0625",
    "recurrent layer in bf16": "float16, 0",
    "10,000 gradients into the layer norm in fp16": "10000",
    "10,000 gradients into the embedding in bf16": "9984",
    "a shared weight's gradients in fp16": "4096",
    "fp32 products": "every bit is kept",
    "running out of memory": "a clear error",
}


def test_runs_share_cards_as_far_as_their_memory_allows(tmp_path):
    room = partial(cards.room_on, [cards.Card("a", 5000), cards.Card("b", 3000)], folder=tmp_path)
    got = []

    def whole_card():
        with room(0) as index:
            got.append(index)

    waiter = threading.Thread(target=whole_card)
    with room(2000) as first, room(2000) as second:
        with room(1500) as third:
            waiter.start()
            waiter.join(0.2)
            assert (first, second, third, got) == (0, 0, 1, [])
        waiter.join()
    assert got == [1]


def test_a_run_that_asks_for_more_than_a_card_has_gets_all_of_it(tmp_path):
    with cards.room_on([cards.Card("a", 5000)], 9000, tmp_path) as index:
        assert index == 0


def test_checking_the_weights_takes_as_many_operations_in_half_as_in_fp32(small_corpus):
    def operations(precision):
        updater = trainer_of(small_corpus, "w2v2_conformer", precision=precision).updater
        with torch.profiler.profile() as profile:
            updater._state_norm()
        return sum(event.cpu_parent is None for event in profile.events())

    assert operations("fp16") == operations("fp32")


def test_off_the_cpu_a_convolution_over_frames_has_upstreams_layout_and_the_same_function(monkeypatch):
    layer, frames = TimeConvolution(8, 4, groups=8, stride=2), torch.randn(2, 11, 8)
    expected = layer(frames)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.nn.functional, "conv2d", None)
    torch.testing.assert_close(layer(frames), expected)


@pytest.mark.parametrize("shape", [(3, 5, 7), (296, 128, 128), (1200, 257, 80), (64, 2048, 512)])
def test_fast_products_keep_every_bit_of_fp32(shape):
    left, right = torch.randn(2, *shape[:2]), torch.randn(2, *shape[1:])
    with fast_products(CPU):
        products = torch.stack([left[0] @ right[0], (left @ right)[1]])
    # Rounding an operand to bf16 would be off by a thousand times more.
    torch.testing.assert_close(products.double(), left.double() @ right.double(), rtol=0, atol=5e-6 * shape[1] ** 0.5)


def test_a_rank_that_fails_alone_does_not_wait_for_the_others(monkeypatch):
    destroyed = []
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_: None)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: destroyed.append(True))
    with pytest.raises(MemoryError), Ranks(0, 2).together(CPU):
        raise MemoryError
    assert not destroyed
    with Ranks(0, 2).together(CPU):
        pass
    assert destroyed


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
    monkeypatch.setattr(Updater, "update", lambda *_, **__: torch.empty(2**55))
    assert f"Halve {key}.seconds" in cli("train", recipe, "--data", small_corpus, "--out", tmp_path, fails=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_says_when_there_is_no_gpu(cli):
    assert "no GPU" in cli("check-gpu", fails=True)


@pytest.mark.slow
def test_the_gpu_checks_find_what_is_known_of_half_precision_and_avecs_failure_alone():
    """On a CPU each check agrees with itself, so its findings are held against values worked by hand."""
    found = {check.name: check.found for check in gpu_checks.checks(devices.find_device())}
    assert {name: found[name] for name in KNOWN} == KNOWN
    failing = [name for name, text in found.items() if text.startswith("not finite")]
    assert failing == ["avec_ao reported in fp16", "avec_av reported in fp16"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["train", "targets"])
def test_a_job_that_asked_for_a_gpu_does_not_run_on_the_cpu(cli, small_corpus, tmp_path, command):
    assert "asked for a GPU" in cli(
        command, "speech2c", "--data", small_corpus, "--out", tmp_path, "--gpus", 1, fails=True
    )


def test_a_card_that_the_build_has_no_kernels_for_is_named(monkeypatch):
    card = {"is_available": True, "current_device": 0, "device_count": 1, "set_device": None, "get_device_name": "V100"}
    for name, value in (
        card | {"get_arch_list": ["sm_75", "sm_100a", "compute_120"], "get_device_capability": (7, 0)}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(InputError, match="no kernels for a V100"):
        devices.find_device()


def test_the_gpu_checks_catch_a_device_that_follows_other_rules(monkeypatch):
    turns = count()

    @contextmanager
    def stock_autocast_on_the_device(precision, **options):
        is_device = next(turns) % 2 == 0
        with torch.autocast("cpu", dtype_of(precision)) if is_device else arithmetic(precision, **options):
            yield

    monkeypatch.setattr(gpu_checks, "arithmetic", stock_autocast_on_the_device)
    monkeypatch.setattr(gpu_checks, "recipe_files", dict)
    monkeypatch.setattr(gpu_checks, "_short_embedding", lambda *_: SimpleNamespace(holds=True))  # it takes one turn
    failed = [str(check) for check in gpu_checks.checks(CPU) if not check.holds]
    assert "FAILED  exp in fp16: float16, inf, not float32, 1.63e+05" in failed
