"""torch's private names, under names of our own. One that this torch lacks is listed in `MISSING`."""

import pkgutil
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

MISSING: list[str] = []


def _find(name: str) -> Any:
    """What is missing fails only when it is used, so that the watch can first say so and keep out."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        MISSING.append(name)

    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise RuntimeError(f"torch {torch.__version__} has no {name}, which nanbench needs.")

    return type("Missing", (), {"__init__": refuse})


def _require(owner: Any, *names: str) -> None:
    MISSING.extend(f"{type(owner).__name__}.{name}" for name in names if not hasattr(owner, name))


# Modes.
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
current_dispatch_mode = _find("torch.utils._python_dispatch:_get_current_dispatch_mode")
without_top_dispatch_mode = _find("torch.utils._python_dispatch:_pop_mode_temporarily")
function_mode_count = _find("torch:_C._len_torch_function_stack")
function_mode_at = _find("torch:_C._get_function_stack_at")
push_function_mode = _find("torch:_C._push_on_torch_function_stack")
pop_function_mode = _find("torch:_C._pop_torch_function_stack")

# Tracers and transforms.
_jit_trace = _find("torch:_C._get_tracing_state")
_transform_level = _find("torch:_C._functorch.maybe_current_level")
_dispatch_mode_of_kind = _find("torch:_C._get_dispatch_mode")
_TRACERS = [_find(f"torch:_C._TorchDispatchModeKey.{kind}") for kind in ("FAKE", "PROXY")]

# Autograd.
current_autograd_node = _find("torch:_C._current_autograd_node")
current_backward_id = _find("torch:_C._current_graph_task_id")
next_node_number = _find("torch.autograd:_get_sequence_nr")
_find("torch.autograd.graph:_engine_run_backward")
BACKWARD_ENTRY = "_engine_run_backward"  # the function on the stack below which autograd runs

# The dispatcher.
AUTOCAST_CPU = _find("torch:_C.DispatchKey.AutocastCPU")
key_set = _find("torch:_C.DispatchKeySet")
keys_after = _find("torch:_C._dispatch_keyset_full_after")
excluding_keys = _find("torch:_C._ExcludeDispatchKeyGuard")
has_kernel = _find("torch:_C._dispatch_has_kernel_for_dispatch_key")
all_operation_names = _find("torch:_C._dispatch_get_all_op_names")
remove_kernels = _find("torch.library:Library._destroy")

# Tensors, layers and loaders.
has_storage = _find("torch:_C._has_storage")
foreach_norm = _find("torch:_foreach_norm")
foreach_copy = _find("torch:_foreach_copy_")
sparse_values = _find("torch:Tensor._values")
BatchNorm = _find("torch.nn.modules.batchnorm:_BatchNorm")
MAP_DATASET = _find("torch.utils.data.dataloader:_DatasetKind.Map")

_require(nn.Identity(), "_modules", "_parameters", "_buffers", "_forward_hooks", "_compiled_call_impl")
_require(nn.Identity(), "_replicate_for_data_parallel")
_require(torch.empty(0), "_version", "_is_view")
_require(torch.ops.aten.add.Tensor, "_schema")
_require(torch.amp.GradScaler("cpu"), "_scale")
_require(torch.autocast("cpu", enabled=False), "_enabled")

COMPILED_CALL = "_compiled_call_impl"  # an attribute of a module that was compiled in place
REPLICATE = "_replicate_for_data_parallel"
_COMPILED_CHILD = "_orig_mod"


def is_being_recorded() -> bool:
    """A tracer, a transform or a CUDA graph would record the watch's own work too, or fail on it."""
    return bool(
        _jit_trace()
        or _transform_level() is not None
        or any(map(_dispatch_mode_of_kind, _TRACERS))
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Gives the module's own table, which may be written to."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Gives the module's own table, which may be written to."""
    return module._buffers


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """Gives the module that `torch.compile` has wrapped in this one, if it has."""
    return module._modules.get(_COMPILED_CHILD)


def is_compiled(module: nn.Module) -> bool:
    return _COMPILED_CHILD in module._modules or bool(getattr(module, COMPILED_CALL, None))


def rebuilder(name: str) -> Any:
    """Gives one of the functions with which a pickle makes its tensors."""
    return getattr(torch._utils, name)


def compiler() -> Any:
    """Gives the compiler's module, if the script has loaded it."""
    return sys.modules.get("torch._dynamo")


def version_of(tensor: Tensor) -> int:
    """It rises with each write, but not with one through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def poses_as_tensor(tensor: Tensor) -> bool:
    """It wraps other tensors, and is no sharded one."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "_local_tensor")


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def local_part(tensor: Tensor) -> Tensor:
    """Gives a sharded tensor's part on this rank, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def arguments_of(operation: Any) -> list[Any]:
    return operation._schema.arguments


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def scale_on_device(scaler: Any) -> Tensor | None:
    """Unlike `get_scale`, this does not wait for the device."""
    return getattr(scaler, "_scale", None)


def is_enabled(region: Any) -> bool:
    return region._enabled


def fused_step_may_skip(optimizer: Any) -> bool:
    return getattr(optimizer, "found_inf", None) is not None
