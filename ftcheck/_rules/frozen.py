"""Products with a constant, in forward mode. torch would multiply by a zero tangent of its size too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_input, conv2d_input, conv3d_input

from ftcheck._program.call import call
from ftcheck._program.linear import Adjoints, Diagonal
from ftcheck._rules.branches import is_mapped
from ftcheck._rules.forms.precision import as_autocast_would
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sites import user_site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError

_LEAST_WORK = 2**16  # multiplications, below which torch's way is quicker


def _is_frozen(tensor: Tensor) -> bool:
    return not (functorch.is_tracked(tensor) or functorch.has_tangent(tensor) or is_mapped(tensor))


def _operands(x: Any, weight: Any, work: Callable[[], int]) -> tuple[Tensor, Tensor] | None:
    """Both as the kernel would get them, with the weight as plain data. None to leave it to torch."""
    is_real = lambda tensor: (
        isinstance(tensor, Tensor) and tensor.is_floating_point() and kind_of(functorch.data_of(tensor)).dense
    )
    if not (is_real(x) and is_real(weight) and x.dim() and weight.dim() > 1 and work() >= _LEAST_WORK):
        return None
    if _is_frozen(x) or not _is_frozen(weight):
        return None
    x, weight = as_autocast_would(x), as_autocast_would(weight)
    return (x, functorch.data_of(weight)) if x.dtype == weight.dtype else None


def _mapped_by(
    forward: Callable[..., Tensor], backward: Callable[..., Tensor], x: Tensor, weight: Tensor
) -> Any:
    """Both take a tensor and the weight. Autograd does not save that, so its version is checked here."""
    then, site = functorch.version_of(weight), user_site()

    def checked(apply: Callable[..., Tensor], tensor: Tensor) -> Tensor:
        if functorch.version_of(weight) != then:
            raise RematError(
                f"the {describe(weight)} that {site} multiplies by has been modified by an inplace operation, "
                "and a derivative needs it. Write to it after the backward pass, or multiply by a clone()."
            )
        return apply(tensor, weight)

    return call(Diagonal([(0, Adjoints(partial(checked, forward), partial(checked, backward)))]), [x])[0]


def _matmul(input: Any, other: Any) -> Any:
    if found := _operands(input, other, lambda: max(input.numel() * other.shape[-1], other.numel())):
        (x, weight), shape = found, input.shape
        if x.dim() > 1 or weight.dim() == 2:
            return _mapped_by(torch.matmul, lambda y, w: (y @ w.mT).sum_to_size(shape), x, weight)
    if found := _operands(other, input, lambda: max(other.numel() * input.shape[-2], input.numel())):
        (x, weight), shape = found, other.shape
        if x.dim() > 1 or weight.dim() == 2:
            return _mapped_by(lambda x, w: w @ x, lambda y, w: (w.mT @ y).sum_to_size(shape), x, weight)
    return NotImplemented


def _with_dims(count: int, input: Any, mat2: Any) -> Any:
    """`mm` and `bmm` do not broadcast."""
    fits = (
        all(isinstance(x, Tensor) and x.dim() == count for x in (input, mat2))
        and input.shape[:-2] == mat2.shape[:-2]
    )
    return _matmul(input, mat2) if fits else NotImplemented


def _fits(bias: Any, x: Any, shape: Sequence[int]) -> bool:
    """Whether torch would take this bias for a result of that shape. If not, it is torch that says so."""
    if bias is None:
        return True
    if not (isinstance(bias, Tensor) and isinstance(x, Tensor) and bias.dim() <= len(shape)):
        return False
    sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
    return as_autocast_would(bias).dtype == as_autocast_would(x).dtype and all(
        has in (1, wants) for has, wants in sizes
    )


def _plus(product: Any, bias: Tensor | None) -> Any:
    return product if product is NotImplemented or bias is None else product + as_autocast_would(bias)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if weight.dim() != 2 or not _fits(bias, input, weight.shape[:1]):
        return NotImplemented
    return _plus(_matmul(input, weight.mT), bias)


def _addmm(input: Any, mat1: Any, mat2: Any) -> Any:
    fits = _fits(input, mat1, (*mat1.shape[:1], *mat2.shape[1:]))
    return _plus(_with_dims(2, mat1, mat2), input) if fits else NotImplemented


def _convolution(
    kernels: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    found = _operands(input, weight, lambda: max(input.numel() * weight[:, 0].numel(), weight.numel()))
    if found is None or isinstance(padding, str) or input.dim() != weight.dim():
        return NotImplemented
    if bias is not None and not (_fits(bias, input, weight.shape[:1]) and bias.shape == weight.shape[:1]):
        return NotImplemented
    (x, weight), options, shape = found, (stride, padding, dilation, groups), input.shape
    forward, backward = kernels
    result = _mapped_by(
        lambda x, w: forward(x, w, None, *options), lambda y, w: backward(shape, w, y, *options), x, weight
    )
    return _plus(result, None if bias is None else bias.view(-1, *[1] * (x.dim() - 2)))


PRODUCTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), partial(_with_dims, 2)),
    **dict.fromkeys((torch.bmm, Tensor.bmm), partial(_with_dims, 3)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    F.linear: _linear,
    F.conv1d: partial(_convolution, (F.conv1d, conv1d_input)),
    F.conv2d: partial(_convolution, (F.conv2d, conv2d_input)),
    F.conv3d: partial(_convolution, (F.conv3d, conv3d_input)),
}


def product(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A graph has a pass for these zeros, and `forward_ad` takes no program, so those are left to torch."""
    if (
        is_tracing()
        or not functorch.jvp_levels()
        or not kwargs.keys().isdisjoint(("out", "out_dtype", "alpha", "beta"))
    ):
        return NotImplemented
    return PRODUCTS[func](*args, **kwargs)
