"""Give an elementary form the accuracy of its kernel."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.ops import has_autocast_rule
from ftcheck._util.state import is_under_autocast

Function = Callable[..., Any]


def wide(x: Tensor) -> Tensor:
    """Kernels compute half precision in float32."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def without_autocast(x: Tensor) -> Any:
    return torch.autocast(x.device.type, enabled=False) if is_under_autocast(x) else nullcontext()


def as_autocast_would(x: Tensor) -> Tensor:
    """For an op that autocast runs in lower precision."""
    is_cast = is_under_autocast(x) and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _call_on(convert: Callable[[Tensor], Tensor], fn: Function, args: Any, kwargs: Any) -> Any:
    arguments: Any = args, kwargs
    args, kwargs = optree.tree_map(lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, arguments)
    return fn(*args, **kwargs)


def widened(form: Function, op: str) -> Function:
    """Compute in float32 at least. The result stays so where autocast would have run the aten `op` so."""

    @functools.wraps(form)
    def run(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        floats = [tensor for tensor in given if isinstance(tensor, Tensor) and tensor.is_floating_point()]
        if all(tensor.element_size() > 2 for tensor in floats):
            return form(*args, **kwargs)
        with without_autocast(floats[0]):
            result = _call_on(wide, form, args, kwargs)
        if result is NotImplemented or (is_under_autocast(floats[0]) and has_autocast_rule(op, floats[0])):
            return result
        return result.to(functools.reduce(torch.promote_types, (tensor.dtype for tensor in floats)))

    return run


def anchored(form: Function, kernel: Function, *, under_vmap: bool = True) -> Function:
    """The kernel's value and checks, with the derivatives of `form`. Not all kernels can run `under_vmap`."""

    @functools.wraps(form)
    def run(first: Any, *args: Any, **kwargs: Any) -> Any:
        has_kernel = under_vmap or functorch.batch_size() is None
        value = _call_on(Tensor.detach, kernel, (first, *args), kwargs) if has_kernel else first
        with without_autocast(value):
            result = _call_on(wide, form, (first, *args), kwargs)
        if result is NotImplemented:
            return result
        result = result.to(value.dtype, copy=True)
        if has_kernel:
            result.detach().copy_(value)
        return result

    return run
