import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nanbench
from nanbench.precision.master import MasterWeights
from nanbench.precision.policy import arithmetic
from nanbench.precision.scaling import LossScaler

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
ON_CUDA_LISTS = {name[6:] for name in torch._C._dispatch_get_all_op_names() if has_kernel(name, "AutocastCUDA")}
# These kernels exist only in CUDA builds of cuDNN and FlashAttention, and a CPU tensor never reaches them.
CUDA_ONLY = {
    *("_cudnn_rnn", "cudnn_convolution", "cudnn_convolution_transpose", "_scaled_dot_product_flash_attention"),
    *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"),
}


def arguments(name, t, index):
    """`t(shape…)` makes a floating tensor and `index(shape…)` an integer one."""
    base = name.split(".")[0]
    convolution = (t(1, 2, 4), t(2, 2, 3), None, [1], [0], [1], False, [0], 1)
    if "upsample" in base:
        axes = 3 if "3d" in base else 2 if "2d" in base else 1
        return t(1, 1, *[2] * axes), [4] * axes, *([] if "nearest" in base else [False])
    if base.startswith("conv") and base.endswith("d"):
        return t(1, 2, *[4] * int(base[-2])), t(2, 2, *[3] * int(base[-2]))
    square = t(3, 3)
    by_name = {
        "_convolution": (*convolution, False, False, True, True),
        "_convolution.deprecated": (*convolution, False, False, True),
        "convolution": convolution,
        "conv_tbc": (t(4, 1, 2), t(3, 2, 2), t(2)),
        "addbmm": (square, t(2, 3, 3), t(2, 3, 3)),
        "addmv": (t(3), square, t(3)),
        "addr": (square, t(3), t(3)),
        "bilinear": (square, t(3, 3), t(2, 3, 3)),
        "mv": (square, t(3)),
        "prelu": (square, t(1)),
        "einsum": ("ij,jk", [square, t(3, 3)]),
        "gru_cell": (square, t(3, 3), t(9, 3), t(9, 3)),
        "lstm_cell": (square, [t(3, 3), t(3, 3)], t(12, 3), t(12, 3)),
        "pow.Scalar": (2, square),
        "layer_norm": (square, [3]),
        "rms_norm": (square, [3]),
        "native_layer_norm": (square, [3], None, None, 1e-5),
        "norm.ScalarOpt_dim": (square, 2, [0]),
        "nuclear_norm.dim": (square, [0, 1]),
        "linalg_matrix_norm": (square, 1),
        "renorm": (square, 2, 0, 1),
        "nll_loss": (square, index(3)),
        "multi_margin_loss": (square, index(3)),
        "nll_loss2d": (t(1, 3, 2, 2), index(1, 2, 2)),
        "multilabel_margin_loss": (square, index(3, 3)),
        "cosine_embedding_loss": (square, t(3, 3), t(3)),
        "poisson_nll_loss": (square, t(3, 3), True, False, 1e-8, 1),
        "grid_sampler": (t(1, 1, 2, 2), t(1, 2, 2, 2), 0, 0, False),
        "index_put": (square, [index(3)], t(3, 3)),
        "scatter_add": (square, 0, index(3, 3), t(3, 3)),
        "tensordot": (square, t(3, 3), [0], [0]),
        "triplet_margin_loss": (square, t(3, 3), t(3, 3)),
    }
    groups = {
        "baddbmm scaled_dot_product_attention": (t(2, 3, 3), t(2, 3, 3), t(2, 3, 3)),
        "bmm": (t(2, 3, 3), t(2, 3, 3)),
        "dot vdot": (t(3), t(3)),
        "chain_matmul linalg_multi_dot": ([square, t(3, 3)],),
        "frobenius_norm.dim logsumexp sum.dim_IntList": (square, [0]),
        "cumprod cumsum softmax.int log_softmax.int prod.dim_int group_norm pow.Tensor_Scalar": (square, 1),
    }
    by_name |= {member: value for names, value in groups.items() for member in names.split()}
    schema = operation(name)._schema.arguments
    return by_name.get(name) or [
        t(3, 3) for part in schema if str(part.type) == "Tensor" and not part.has_default_value()
    ]


def operation(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


class StopAtFusedCells(TorchDispatchMode):
    """CUDA's fused recurrent cells have no fake kernel. Each returns states shaped and typed like its last one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_thnn_fused" in func.__name__:
            return tuple(args[2].to(args[0].dtype) for _ in func._schema.returns)
        return func(*args, **(kwargs or {}))


def output_dtypes(name, device, dtypes):
    """Operands take the given dtypes by turns."""
    made = []

    def tensor(*shape):
        made.append(None)
        values = torch.eye(3, device=device) if shape == (3, 3) else torch.ones(shape, device=device)
        return values.to(dtypes[len(made) % len(dtypes)])

    values = arguments(name, tensor, lambda *shape: torch.zeros(shape, dtype=torch.long, device=device))
    try:
        with StopAtFusedCells():
            result = operation(name)(*values)
    except RuntimeError as error:
        assert "unsafe to autocast" in str(error)
        return "refused"
    return [part.dtype for part in (result if isinstance(result, tuple) else [result])]


@pytest.mark.libraries  # older torch cannot fake all of these on a machine without CUDA
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(ON_CUDA_LISTS - CUDA_ONLY))
def test_every_op_on_cudas_autocast_lists_gives_cudas_dtype(name):
    for precision, half in HALVES.items():
        for dtypes in ([half], [torch.float32], [half, torch.float32]):
            with FakeTensorMode(), torch.autocast("cpu", enabled=False):
                torch.set_autocast_enabled("cuda", True)
                torch.set_autocast_dtype("cuda", half)
                try:
                    expected = output_dtypes(name, "cuda", dtypes)
                finally:
                    torch.set_autocast_enabled("cuda", False)
                    torch.set_autocast_dtype("cuda", torch.float16)
            with nanbench.autocast(precision):
                assert output_dtypes(name, "cpu", dtypes) == expected


def test_ops_that_only_cpu_autocast_casts_are_left_alone_and_stock_autocast_is_unchanged():
    x = torch.ones(1, 1, 2, 2, 2, dtype=torch.bfloat16)
    with nanbench.autocast("bf16"):
        assert (F.max_pool3d(x, 2).dtype, x.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    with torch.autocast("cpu"):
        assert (F.max_pool3d(x, 2).dtype, x.softmax(0).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_models_own_fp32_region_is_honoured(device):
    x = torch.ones(2, 2)
    with nanbench.autocast("fp16"):
        with torch.autocast(device, enabled=False):
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.float16
    assert (x @ x).dtype == torch.float32


@given(st.integers(0, 1000), st.sampled_from([30, 100, 300]), st.sampled_from(["linear", "convolution", "matmul"]))
def test_emulation_overflows_where_native_fp16_does_forward_and_backward(seed, size, kind):
    torch.manual_seed(seed)
    function, shapes = {
        "linear": (F.linear, [(6, 8), (5, 8)]),
        "convolution": (F.conv1d, [(2, 4, 6), (3, 4, 3)]),
        "matmul": (torch.matmul, [(2, 6, 8), (2, 8, 5)]),
    }[kind]
    # Whole numbers, so that the order of the sums cannot move a result across the limit.
    operands = [(torch.randn(shape) * size).round().half().requires_grad_() for shape in shapes]
    native = function(*operands)
    with nanbench.autocast("fp16"):
        emulated = function(*operands)
    assert torch.equal(emulated, native)
    if kind != "convolution":  # whose native CPU backward rounds its partial sums, as no GPU does
        upstream = (torch.randn(native.shape) * size).round().half()
        for ours, theirs in zip(*(torch.autograd.grad(y, operands, upstream) for y in (emulated, native)), strict=True):
            assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("total", "expected"), [(65519, 65504), (65520, torch.inf)])
def test_a_product_overflows_exactly_at_fp16s_limit(total, expected):
    left, right = torch.tensor([[32768.0, 32736, total - 65504]]), torch.ones(3, 1)
    with nanbench.autocast("fp16"):
        assert (left @ right).item() == expected == (left.half() @ right.half()).item()


@pytest.mark.libraries
def test_checkpointing_recomputes_with_cudas_rules_after_the_block_has_ended():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(3, 2, 8, requires_grad=True)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        with nanbench.autocast("fp16"):
            loss = run(x)[..., 0].sum()
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


def test_a_whole_model_run_casts_nothing_and_keeps_small_steps_in_the_master_weights():
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.ones_(model.weight)
    master = MasterWeights(model)
    optimiser = torch.optim.SGD(master.weights, 1e-4)  # a step that fp16 cannot take from 1
    for _ in range(100):
        with arithmetic("fp16", whole_model=True, device=torch.device("cpu")):
            output = model(torch.ones(1, 1).half())
            assert output.softmax(0).dtype == torch.float16
        (output * 128).backward()
        master.take_gradients()
        master.weights[0].grad /= 128
        optimiser.step()
        master.round_into_model()
        master.clear_gradients()
    assert model.weight.item() == torch.tensor(0.99).half().item()


@given(st.lists(st.booleans(), max_size=25))
def test_the_scale_moves_as_torchs_own_does(finite_steps):
    ours, theirs = LossScaler(1024, 3, 1e-9, applied=True), torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)
    weight = nn.Parameter(torch.ones(1))
    optimiser = torch.optim.SGD([weight], 0)
    for finite in finite_steps:
        optimiser.zero_grad()
        theirs.scale(weight * (1 if finite else torch.inf)).backward()
        theirs.step(optimiser)
        theirs.update()
        ours.update(finite)
        assert ours.scale == theirs.get_scale()


@pytest.mark.parametrize("applied", [True, False])
def test_the_21st_halving_from_128_is_fatal_with_or_without_a_scale(applied):
    scaler = LossScaler(128, 256, 1e-4, applied)
    for _ in range(21):
        assert not scaler.at_floor and (applied or scaler.scale == 1)
        scaler.update(finite=False)
    assert scaler.at_floor


ROWS = torch.tensor([1.0, -1.0]).repeat(10_000, 1)
SUMS = {
    "layer norm": lambda w: F.layer_norm(ROWS.to(w.dtype), (2,), w, w * 0),
    "its bias": lambda w: F.layer_norm(ROWS.to(w.dtype), (2,), w.detach(), w),
    "rms norm": lambda w: F.rms_norm(ROWS.to(w.dtype), (2,), w),
    "group norm": lambda w: F.group_norm(ROWS.to(w.dtype)[..., None], 1, w, w * 0),
    "batch norm": lambda w: F.batch_norm(ROWS.to(w.dtype), None, None, w.detach(), w, True),
    "embedding": lambda w: F.embedding(torch.zeros(10_000, dtype=torch.long), w[None]),
    "embedding bag": lambda w: F.embedding_bag(torch.zeros(10_000, 1, dtype=torch.long), w[None], mode="sum"),
    "a broadcast": lambda w: ROWS.to(w.dtype) + w,
    "prelu": lambda w: -F.prelu(-ROWS.abs().to(w.dtype), w),
    "a linear layer's bias": lambda w: F.linear(ROWS.to(w.dtype), torch.eye(2, dtype=w.dtype), w),
    "unfolded patches": lambda w: F.unfold(w[:1].view(1, 1, 1, 1), (100, 100), padding=99),
}


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("name", SUMS)
def test_10000_unit_gradients_into_a_half_weight_sum_to_10000(name, precision):
    weight = torch.ones(2, dtype=HALVES[precision], requires_grad=True)
    with arithmetic(precision, whole_model=True, device=torch.device("cpu")):
        output = SUMS[name](weight)
    output.backward(torch.ones_like(output))
    assert weight.grad[0].item() == pytest.approx(10_000, rel=2**-8)


@pytest.mark.parametrize("precision", HALVES)
def test_a_shared_weights_gradients_add_up_as_under_torchs_own_autocast(precision):
    weight, gradients = nn.Parameter(torch.ones(1, 1)), []
    for region in (nanbench.autocast(precision), torch.autocast("cpu", HALVES[precision])):
        with region:
            loss = sum(F.linear(torch.full((1, 1), size), weight).float() for size in (4096.0, 1.0))
        gradients.append(torch.autograd.grad(loss, weight)[0].item())
    assert gradients == [4096, 4096]
    weight.data += 1
    with nanbench.autocast(precision):
        assert F.linear(torch.ones(1, 1), weight).item() == 2, "the next block casts afresh"


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_in_fp16_under_bf16_too_as_cudnns_is(layer):
    with nanbench.autocast("bf16"):
        assert layer(2, 2)(torch.ones(3, 2))[0].dtype == torch.float16
