"""Sizes in bytes and shapes, as people type and read them."""

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(
    r"\s*(\d+\.?\d*|\.\d+)(e\+?\d+)?\s*(?:([kmgt])(i?)b?|b|bytes?)?\s*", re.IGNORECASE | re.ASCII
)


def parse_size(size: object, name: str = "limit") -> int:
    """Bytes from a number or from text. "GiB" and "Gi" are powers of 1024; "GB" and "G" of 1000."""
    count = math.nan
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        digits, exponent, prefix, binary = match.groups("")
        count = float(digits + exponent) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower())
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise ValueError(
            f'{name} must be a number of bytes, or a size such as "2GiB" or "512 MB"; got {size!r}'
        )
    return round(count)


def format_size(count: int, *, round_up: bool = False) -> str:
    power = min((max(count, 1).bit_length() - 1) // 10, 4)
    if power == 0:
        return f"{count} B"
    tenths = 10 * count / 1024**power
    return f"{(math.ceil(tenths) if round_up else round(tenths)) / 10:.1f} {' KMGT'[power]}iB"


def describe(tensor: Any) -> str:
    """For an error message. It takes anything with a dtype and a shape."""
    return f"{str(tensor.dtype).removeprefix('torch.')} tensor of shape {list(tensor.shape)}"
