"""Finding attention by its arithmetic: a batched product that reaches a softmax, or one of torch's fused kernels."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanbench.tracing.calls import PRODUCTS, is_real_or_complex
from nanbench.tracing.operations import Operation, Place

_MASKED = -9e3  # a row whose best score is below this has no visible key


class Attention(NamedTuple):
    """This is one attention of a forward pass."""

    place: Place  # of the product
    logits: Tensor  # the largest of each matrix of scores, as the softmax sees it
    in_fp16: float  # the largest that fp16 had to hold, before any scaling; 0 if it held none
    sources: list[Tensor]  # the scores, or a fused kernel's queries and keys
    is_fused: bool = False


class _Product(NamedTuple):
    """This is a batched product that may yet reach a softmax."""

    place: Place
    peak: float
    in_fp16: float


def largest(tensor: Tensor) -> float:
    low, high = torch.stack(tensor.aminmax()).nan_to_num(0, 0, 0).tolist()
    return float(max(high, -low))


def _by_matrix(row_peaks: Tensor) -> Tensor:
    peaks = row_peaks.float().nan_to_num(0, 0, 0)
    return peaks.masked_fill(peaks < _MASKED, 0).abs().amax(-1).flatten()


class AttentionFinder:
    """It is shown each operation of one forward pass."""

    def __init__(self) -> None:
        self._products: WeakKeyDictionary[Any, _Product] = WeakKeyDictionary()

    def find(self, operation: Operation) -> Attention | None:
        call = operation.call
        if call.is_fused_attention:
            sums = operation.result[1]  # the logarithm of each row's sum, which is close to its largest score
            if not (isinstance(sums, Tensor) and sums.dim() in (3, 4) and sums.numel()):
                return None
            query, key, value = call.args[:3]
            sources = [query] if key is value else [query, key]
            # cuDNN's have a last axis of one.
            return Attention(operation.place, _by_matrix(sums.flatten(2)), 0, sources, is_fused=True)
        if call.name in ("bmm", "baddbmm"):
            for output in operation.outputs:
                is_masked = call.name == "baddbmm"
                peak = largest(output.masked_fill(output < _MASKED, 0) if is_masked else output)
                self._mark(output, _Product(operation.place, peak, peak * (output.dtype == torch.float16)))
        elif self._products and call.name not in PRODUCTS:
            return self._follow(operation)
        return None

    def _follow(self, operation: Operation) -> Attention | None:
        call = operation.call
        operands = [
            each for each in call.operands if is_real_or_complex(each) and each.untyped_storage() in self._products
        ]
        if not operands:
            return None
        scores = max(operands, key=lambda each: self._products[each.untyped_storage()].peak)
        product = self._products[scores.untyped_storage()]
        if call.name in ("softmax", "safe_softmax") and scores.dim() > 2 and call.args[1] in (-1, scores.dim() - 1):
            return Attention(product.place, _by_matrix(scores.amax(-1)), product.in_fp16, [scores])
        for output in (each for each in operation.outputs[:1] if 4 * each.numel() > scores.numel()):
            # An emulated half product is an fp32 one, and then a cast.
            is_rounded = output.dtype == torch.float16 and call.name == "to" and not product.in_fp16
            self._mark(output, product._replace(in_fp16=min(product.peak, largest(output))) if is_rounded else product)
        return None

    def _mark(self, output: Tensor, product: _Product) -> None:
        self._products[output.untyped_storage()] = product
