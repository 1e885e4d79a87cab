"""The stack of torch function modes, and the private functions that such a mode is shown."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ftcheck._torch import optional, private

M = TypeVar("M", bound=TorchFunctionMode)

_count = private("torch._C:_len_torch_function_stack")
_mode_at = private("torch._C:_get_function_stack_at")
_pop = private("torch._C:_pop_torch_function_stack")
_push = private("torch._C:_push_on_torch_function_stack")
_get_state = private("torch._C:_get_torch_function_state")
_set_state = private("torch._C:_set_torch_function_state")
_ENABLED = private("torch._C:_TorchFunctionState.ENABLED")
_DeviceContext = private("torch.utils._device:DeviceContext")
OpPacket: type = private("torch._ops:OpOverloadPacket")
_GATES = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

set_grad_enabled: Callable[..., Any] = private("torch._C:_set_grad_enabled")
set_hooks: Callable[..., Any] = private("torch:Tensor._backward_hooks.__set__")
weight_norm: Callable[..., Any] = private("torch:_weight_norm")
segment_reduce: Callable[..., Any] = private("torch:_segment_reduce")
grouped_mm: Callable[..., Any] = private("torch:_grouped_mm")
pack_padded: Callable[..., Any] = private("torch:_pack_padded_sequence")
pad_packed: Callable[..., Any] = private("torch:_pad_packed_sequence")
safe_softmax: Callable[..., Any] = private("torch:_safe_softmax")
batch_norm_legit: Callable[..., Any] = private("torch:_native_batch_norm_legit")
batch_norm_with_update: Callable[..., Any] = private("torch:ops.aten._batch_norm_with_update")
is_left_aligned: Callable[..., Any] = private("torch:_nested_tensor_from_mask_left_aligned")
_OWNERS = torch, torch.Tensor, torch.linalg, torch.special, private("torch._C:_nn")
# Under torch.func, `Function.apply` arrives as a call of this, with the class as its first argument.
custom_function_call: Callable[..., Any] = private("torch._functorch.autograd_function:custom_function_call")


def spellings(name: str) -> list[Callable[..., Any]]:
    """The functions, methods and aten ops of this name, as a mode is shown them."""
    found = [getattr(owner, name) for owner in _OWNERS if hasattr(owner, name)]
    for prefix in ("", "linalg_", "special_"):
        if packet := optional(f"torch:ops.aten.{prefix}{name}"):
            found += [
                packet,
                *(getattr(packet, overload) for overload in packet.overloads() if "out" not in overload),
            ]
    return found


def find_mode(cls: type[M]) -> M | None:
    return next((mode for i in range(_count()) if isinstance(mode := _mode_at(i), cls)), None)


def innermost_function_mode(cls: type[M]) -> M | None:
    return next((mode for i in reversed(range(_count())) if isinstance(mode := _mode_at(i), cls)), None)


def is_watching(mode: TorchFunctionMode) -> bool:
    """Whether it would be shown a torch call that Python made now."""
    return _get_state() == _ENABLED and any(_mode_at(i) is mode for i in range(_count()))


@cache
def body_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to the active mode.

    A mode is off while it handles a call, so this is how it gets to see the calls inside.
    `torch.overrides.redispatch_function` does the same, but torch 2.11 lacks it.
    """
    scope = {**fn.__globals__, **dict.fromkeys(_GATES, lambda *_: False)}
    copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def default_device() -> torch.device:
    """`torch.get_default_device` asks a new tensor, which gives the CPU wherever modes are turned off."""
    mode: Any = find_mode(_DeviceContext)
    device = torch.device("cpu") if mode is None else mode.device
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


def function_modes() -> list[TorchFunctionMode]:
    """The active modes, less the one behind a default device."""
    return [mode for i in range(_count()) if not isinstance(mode := _mode_at(i), _DeviceContext)]


@contextmanager
def no_function_modes() -> Iterator[None]:
    """Take every mode off the stack, and let new ones run although `no_torch_function` is in force."""
    popped = [_pop() for _ in range(_count())]
    state = _get_state()
    _set_state(_ENABLED)
    try:
        yield
    finally:
        _set_state(state)
        for mode in reversed(popped):
            _push(mode)
