"""Which ops are linear or bilinear, and some others in terms of those. Ops go by their names.

An op that is missing here takes nested jvps of itself, so these tables decide only how fast it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._rules.forms import attention, norms
from ftcheck._rules.forms.precision import wide

Dims = Any  # an int, or several

# In all their differentiated arguments together.
LINEAR = set(
    """add sub subtract rsub neg negative positive sum nansum mean nanmean cumsum diff trace tril triu diag
    diag_embed diagflat diagonal view view_as reshape reshape_as flatten unflatten ravel squeeze
    unsqueeze t T mT H mH adjoint transpose permute movedim moveaxis swapaxes swapdims expand expand_as
    broadcast_to broadcast_tensors sum_to_size repeat tile repeat_interleave roll rot90 flip fliplr
    flipud narrow select slice getitem setitem index_select gather take take_along_dim masked_select
    masked_fill masked_scatter index_add index_copy index_fill index_put scatter_add select_scatter
    slice_scatter diagonal_scatter where cat concat concatenate stack hstack vstack dstack column_stack
    split split_with_sizes tensor_split chunk unbind iter unfold pad constant_pad_nd atleast_1d
    atleast_2d atleast_3d meshgrid block_diag clone copy contiguous to type type_as float double half
    bfloat16 cpu cuda fill zero real imag conj resolve_conj resolve_neg complex view_as_real
    view_as_complex fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn fftshift
    ifftshift avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d interpolate fold pixel_shuffle pixel_unshuffle dropout dropout1d dropout2d
    dropout3d deg2rad rad2deg as_strided alias unsafe_view
    show_before_wrapping as_tensor asarray hsplit vsplit dsplit narrow_copy to_copy index scatter fill_diagonal
    embedding alpha_dropout native_dropout""".split()  # noqa: SIM905
)
# For real numbers.
PIECEWISE_LINEAR = set(
    """abs absolute relu relu6 leaky_relu rrelu hardtanh threshold hardshrink softshrink clamp clip clamp_min
    clamp_max max min amax amin maximum minimum fmax fmin median kthvalue sort topk cummax cummin max_pool1d
    max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d sign sgn floor ceil round
    trunc frac nan_to_num""".split()  # noqa: SIM905
)
# In their first two arguments. Any third tensor is added.
BILINEAR = set(
    """mul multiply matmul mm bmm mv dot vdot vecdot inner outer ger kron cross tensordot linear conv1d conv2d
    conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d""".split()  # noqa: SIM905
)
ALIASES = {"expit": "sigmoid", "true_divide": "div", "divide": "div", "truediv": "div"}
ALIASES |= {f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")}


def _shifted(x: Tensor, dim: Dims) -> tuple[Tensor, Tensor]:
    """So that no exponential overflows. The shift cancels out, and so may be a constant."""
    shift = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    return x - shift, shift


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    powers = _shifted(wide(x := x.to(dtype or x.dtype)), dim)[0].exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype)


def _log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    shifted = _shifted(wide(x := x.to(dtype or x.dtype)), dim)[0]
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    shifted, shift = _shifted(wide(x), dim)
    result = (shifted.exp().sum(dim, keepdim=True).log() + shift).to(x.dtype)
    return result if keepdim else result.squeeze(dim)


def _var(
    x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        return NotImplemented
    total = (wide(x) - wide(x).mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    count = x.numel() // total.numel() - (unbiased if correction is None else correction)
    return (total / max(count, 0)).to(x.dtype)


def _root(x: Tensor) -> Tensor:
    """As for a norm, every derivative at zero is zero."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _std(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    variance = _var(x, *args, **kwargs)
    return variance if variance is NotImplemented else _root(variance)


def _norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """The three spellings agree on the Euclidean norm along one dimension, and on the default."""
    ord = options.pop("p", ord)
    is_one_dim = x.dim() == 1 if dim is None else isinstance(dim, int) or len(dim) == 1
    if any(options.values()) or not (ord in (None, "fro") or (ord == 2 and is_one_dim)):
        return NotImplemented
    return _root(wide(x).square().sum(dim, keepdim=keepdim)).to(x.dtype)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    mean = wide(x).square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    result = wide(x) * (mean + (torch.finfo(mean.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(x.dtype)


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """By halves, which never divides."""
    factors = x.flatten() if dim is None else x.movedim(dim, 0)
    while (count := len(factors)) > 1:
        half = count // 2
        factors = torch.cat([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors[0].unsqueeze(dim) if keepdim and dim is not None else factors[0]


def _logdet(x: Tensor) -> Any:
    sign, logarithm = torch.linalg.slogdet(x)
    return logarithm + sign.detach().log()


def _addmm(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def form(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        return torch.add(x * beta, product(a, b), alpha=alpha) if beta else product(a, b) * alpha

    return form


# For real operands that are not empty and have a dimension.
FORMS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "var": _var,
    "std": _std,
    "norm": _norm,
    "vector_norm": _norm,
    "rms_norm": _rms_norm,
    "group_norm": norms.group_norm,
    "prod": _prod,
    "logdet": _logdet,
    "addmm": _addmm(torch.mm),
    "addmv": _addmm(torch.mv),
    "baddbmm": _addmm(torch.bmm),
    "addcmul": lambda x, a, b, *, value=1: torch.add(x, a * b, alpha=value),
    "addcdiv": lambda x, a, b, *, value=1: torch.add(x, a / b, alpha=value),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "hardswish": lambda x: x * F.relu6(x + 3) / 6,
    "scaled_dot_product_attention": partial(attention.attention_with, lambda *_: None),  # a chunk is a program
}
