"""Calls that read a tensor's values in Python, and equal ones that a graph can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._rules.forms import experts, indexing
from ftcheck._rules.picks import Picks
from ftcheck._torch import overrides
from ftcheck._torch.compilers import tracing
from ftcheck._torch.functorch import data_of

# transformers calls this in place of torch's op when it is traced. Its custom backward has no derivative.
_GROUPED_MM_OF_TRANSFORMERS = "transformers.grouped_mm_fallback"


def _is_unknown(scalar: Tensor) -> bool:
    return not tracing.is_constant(data_of(scalar))


def _is_an_untraceable_grouped_mm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is overrides.grouped_mm:  # its fake kernel takes one dtype
        return (args[0] if args else kwargs["input"]).dtype is not torch.bfloat16
    return isinstance(func, overrides.OpPacket) and str(func) == _GROUPED_MM_OF_TRANSFORMERS


class Substitutes(TorchFunctionMode):
    """Indexing by a scalar tensor, and a grouped matmul that torch cannot trace."""

    def __init__(self, picks: Picks) -> None:
        super().__init__()
        self._picks = picks

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__getitem__, Tensor.__setitem__) and indexing.has_a_scalar(args[1], _is_unknown):
            return (self._picks.getitem if func is Tensor.__getitem__ else self._picks.setitem)(*args)
        if _is_an_untraceable_grouped_mm(func, args, kwargs):
            result = experts.grouped_mm(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
