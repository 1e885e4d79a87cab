"""Running products and sums of exponentials. They never divide, so zeros and wide ranges do no harm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ftcheck._rules.forms.pointwise import logaddexp


def scan(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, keys: Tensor | None = None
) -> Tensor:
    """An inclusive scan by doubling the reach, which starts anew where the sorted `keys` change."""
    size, reach = x.shape[dim] if x.dim() else 1, 1
    while reach < size:
        head, tail = x.split([reach, size - reach], dim)
        joined = combine(x.narrow(dim, 0, size - reach), tail)
        if keys is not None:
            joined = joined.where(
                keys.narrow(dim, 0, size - reach) == keys.narrow(dim, reach, size - reach), tail
            )
        x, reach = torch.cat([head, joined], dim), 2 * reach
    return x


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return scan(torch.mul, input.to(torch.promote_types(input.dtype, dtype or input.dtype)), dim)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return scan(logaddexp, input, dim)
