"""What makes an experiment safe and true on a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nanbench.torch_compat.private import TorchDispatchMode
from nanbench.tracing.calls import Call

_ALONG_A_DIMENSION = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")


def _indices(call: Call) -> Iterator[tuple[Tensor, int, int]]:
    """Gives each tensor of indices that the operation is given, with the range in which they must lie."""
    given = call.by_name
    name = call.name.rstrip("_")
    if name in ("index", "index_put", "index_put_impl"):
        sizes = iter(given["self"].shape)
        for index in given["indices"]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                sizes = iter(list(sizes)[index.dim() :])
            elif (size := next(sizes, 0)) and index is not None:
                yield index, -size, size
    elif name.startswith(_ALONG_A_DIMENSION) and "dim" in given and given["self"].dim():
        size = given["self"].shape[given["dim"]]
        yield given["index"], -size * (name == "index_fill"), size
    elif name == "embedding":
        yield given["indices"], 0, len(given["weight"])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        target = given["target"]
        scores = given["self"]
        yield target[target != given["ignore_index"]], 0, scores.shape[min(1, scores.dim() - 1)]


class CheckedArguments(TorchDispatchMode):
    """CUDA checks these by an assertion on the device, which ends the process. Here they raise, as on a CPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        for index, low, high in _indices(call) if func.namespace == "aten" else ():
            if ((index < low) | (index >= high)).any():
                raise IndexError(f"an index of {call.name} is out of bounds")
        if call.name == "binary_cross_entropy" and not ((args[0] >= 0) & (args[0] <= 1)).all():
            raise RuntimeError("all elements of input should be between 0 and 1")
        if call.name == "multinomial" and not (args[0].isfinite() & (args[0] >= 0)).all():
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        return func(*args, **call.kwargs)


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN by default, and products on request, keep only 10 bits of an fp32 operand."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        try:
            products = torch.get_float32_matmul_precision()
            convolutions = backends.cudnn.allow_tf32
        except RuntimeError:  # the script uses torch 2.9's switches, which may not be mixed with these
            for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        else:
            restore.callback(setattr, backends.cudnn, "allow_tf32", convolutions)
            backends.cudnn.allow_tf32 = False
            if products != "highest":
                # Setting that precision again would also set oneDNN's, which the script may never have asked for.
                if hasattr(backends.mkldnn, "matmul"):
                    restore.callback(
                        setattr, backends.mkldnn.matmul, "fp32_precision", backends.mkldnn.matmul.fp32_precision
                    )
                restore.callback(torch.set_float32_matmul_precision, products)
                torch.set_float32_matmul_precision("highest")
        yield


def allow_recurrent_backward(model: nn.Module) -> None:
    """cuDNN refuses the backward pass of a layer in evaluation mode. Use it inside `left_as_found`."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not module.training:
            module.training = True
            module.dropout = 0.0
