"""Which dtype CUDA autocast gives each operation. A test holds these lists against torch's own CUDA kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Convert = Callable[[Tensor, torch.dtype], Tensor]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# CUDA casts whole recurrent layers on the way to cuDNN, which a CPU never reaches, and to fp16 even under bf16.
RECURRENT = _names("gru lstm rnn_relu rnn_tanh")
HALF = RECURRENT | _names("""
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
""")
FP32 = _names("""
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_matrix_sqrth log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
""")
FP32_UNLESS_DTYPE_GIVEN = _names("cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum")
WIDEST = _names("addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot")
REFUSED = _names("binary_cross_entropy")
# Given half operands, CUDA sums these or their gradients in fp32, and some CPU kernel sums in half.
SUMMED_IN_FP32 = (HALF - {"prelu"}) | _names("""
    embedding embedding_bag group_norm im2col layer_norm native_layer_norm rms_norm
""")
ALL = HALF | FP32 | FP32_UNLESS_DTYPE_GIVEN | WIDEST | REFUSED

SEQUENCES = (list, tuple)  # `list | tuple` would be built anew for each argument of each operation
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def cast(value: Any, dtype: torch.dtype, convert: Convert = Tensor.to) -> Any:
    """Casts the floating CPU tensors in a tensor or sequence. As in autocast, fp64 is left alone."""
    if isinstance(value, Tensor):
        if value.dtype in _CASTABLE and value.is_cpu:
            return convert(value, dtype)
        return value
    if isinstance(value, SEQUENCES):
        return type(value)([cast(item, dtype, convert) for item in value])
    return value


def cast_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, convert: Convert = Tensor.to
) -> Arguments:
    return cast(args, dtype, convert), {key: cast(value, dtype, convert) for key, value in kwargs.items()}


def apply_rule(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], half: torch.dtype, cached: Convert
) -> Arguments:
    """Returns the arguments with which CUDA autocast would call the operation `name`."""
    if name in RECURRENT:
        return cast_arguments(args, kwargs, torch.float16)
    if name in HALF:
        return cast_arguments(args, kwargs, half, cached)
    if name in FP32:
        return cast_arguments(args, kwargs, torch.float32)
    if name in FP32_UNLESS_DTYPE_GIVEN:
        if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            return args, kwargs
        return cast_arguments(args, kwargs, torch.float32)
    if name in WIDEST:
        has_fp32 = any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in args)
        return cast_arguments(args, kwargs, torch.float32 if has_fp32 else half)
    if name in REFUSED:
        raise RuntimeError(f"{name} is unsafe to autocast, and CUDA refuses it. Use binary_cross_entropy_with_logits.")
    return args, kwargs
