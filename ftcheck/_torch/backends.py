"""The process-wide switches that change what a kernel computes, and the state of the back ends."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from ftcheck._torch import private
from ftcheck._torch.dispatch import Bare, no_modes

_convolution_backend = private("torch._C:_select_conv_backend")
_attention_backend = private("torch:_fused_sdp_choice")
mps_generator: Callable[[], torch.Generator] = private("torch.mps:_get_default_mps_generator")


class Switch(NamedTuple):
    """One flag, as a getter and a setter."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str) -> Switch:
    return Switch(private(f"torch._C:_get_{name}"), private(f"torch._C:_set_{name}"))


def _precision(backend: str, op: str) -> Switch:
    get, set_ = private("torch._C:_get_fp32_precision_getter"), private("torch._C:_set_fp32_precision_setter")
    return Switch(partial(get, backend, op), partial(set_, backend, op))


def _reduction(dtype: str) -> Switch:
    get, set_ = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return Switch(get, lambda both: set_(*both))


_set_deterministic = private("torch._C:_set_deterministic_algorithms")
_DETERMINISTIC = Switch(
    torch.are_deterministic_algorithms_enabled,
    lambda on: _set_deterministic(on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()),
)

CPU_MATMUL_SWITCHES = (_flag("mkldnn_enabled"), _precision("mkldnn", "matmul"))
CPU_SWITCHES = (
    *CPU_MATMUL_SWITCHES,
    _DETERMINISTIC,
    _flag("nnpack_enabled"),
    *(_precision("mkldnn", op) for op in ("conv", "rnn")),
)
ACCELERATOR_SWITCHES = (
    _DETERMINISTIC,
    *(_flag(f"cudnn_{name}") for name in ("enabled", "benchmark", "deterministic")),
    *(_precision("cuda", op) for op in ("matmul", "conv", "rnn")),
    *(_reduction(dtype) for dtype in ("fp16", "bf16")),
    _flag("cublas_allow_fp16_accumulation"),
)


_priorities = _flag("sdp_priority_order")
# These choose among the ops for attention, so a graph keeps what they chose.
ATTENTION_SWITCHES = (
    *(
        Switch(private(f"torch._C:_get_{name}_sdp_enabled"), private(f"torch._C:_set_sdp_use_{name}"))
        for name in ("flash", "math", "cudnn", "overrideable")
    ),
    Switch(private("torch._C:_get_mem_efficient_sdp_enabled"), private("torch._C:_set_sdp_use_mem_efficient")),
    Switch(lambda: tuple(_priorities.get()), lambda order: _priorities.set(list(order))),
    _flag("math_sdp_allow_fp16_bf16_reduction"),
    Switch(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
)

# Patterns for the guard's allowlist. All of torch that they do not match computes from its arguments.
READS_THE_OUTSIDE = r"torch\.(serialization|hub|package|from_file|(_C\.)?Script(Module|Object))"
CONSTANTS = (
    r"torch(\.\w+)*\.(is_(available|built|\w+_supported|acceptable|\w+_capturing)|version|device_count|current_accelerator)"
    r"|torch\._C\._distributed_c10d\.ProcessGroup"
    r"|torch\.cuda\.(get_device_\w+|amp|nvtx|synchronize|memory\.empty_cache)|torch\.accelerator\.synchronize"
)
GETTERS = (
    r"torch\.(get_num_\w*threads|get_float32_matmul_precision|(are|is|get)_deterministic_\w+)"
    r"|torch\.(is_autocast_cache_enabled|(cuda|accelerator)\.current_device\w*)"
    r"|torch\.backends(\.\w+)*\.(__get__|__getattr__|get_\w+|\w+_sdp_enabled)"
    r"|torch\.utils\.(_config_module\.__getattr__|data(\.\w+)*\.__len__)"
    r"|torch\.distributed\.distributed_c10d\.(get_rank|get_world_size|get_backend|is_initialized)"
)
HAS_STATE = (
    r"torch\.(cuda|accelerator|xpu|mps|mtia|Stream|Event|_C\._(cuda_\w+|Cuda\w+|accelerator_\w+))"
    r"|torch\.utils\.data"
)
# The only containers among the globals of torch's layers that a result can depend on.
LAYER_TABLES = re.compile(r"\w+_hooks|_cache")


def may_use_tf32(device: torch.device, ops: Iterable[str] = ("matmul", "conv", "rnn")) -> bool:
    """Whether these ops may round their float32 operands to fewer bits there."""
    backend = "mkldnn" if device.type == "cpu" else "cuda"
    return any(_precision(backend, op).get() not in ("ieee", "none") for op in ops)


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def unfolds_its_input(given: dict[str, Any]) -> bool:
    """Whether a convolution on the CPU, with these arguments, is a matmul over a copy of each window."""
    options = [
        given[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    ]
    with Bare():
        like = lambda tensor: torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        return (
            "Mkldnn"
            not in _convolution_backend(like(given["input"]), like(given["weight"]), None, *options).name
        )


def picks_flash(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` takes its flash kernel for these arguments on the CPU."""
    with Bare(), no_modes():
        like = lambda x: torch.empty(x.shape[-1:], dtype=x.dtype, device="cpu").expand(x.shape)
        examples = [like(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        is_packed = all(arg.stride(-1) == 1 for arg in args[:3])
        return is_packed and _attention_backend(*examples, **kwargs) == SDPBackend.FLASH_ATTENTION.value
