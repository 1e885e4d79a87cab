"""Raise if a tensor says so, in a captured graph too."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing
from ftcheck.errors import RematError

_library = torch.library.Library("ftcheck", "FRAGMENT")


def _refuse_if(condition: Tensor, message: str) -> Tensor:
    if not condition.is_meta and condition.any():
        raise RematError(message)
    return condition.new_ones(())


_library.define("refuse_if(Tensor condition, str message) -> Tensor")
_library.impl("refuse_if", _refuse_if, "CompositeExplicitAutograd")
torch.library.register_fake("ftcheck::refuse_if", lambda condition, _: condition.new_empty(()), lib=_library)
REFUSE_IF = torch.ops.ftcheck.refuse_if.default


def refusing_if(condition: Tensor, message: str) -> Callable[[Tensor], Tensor]:
    """Raise if `condition` holds anywhere, for any example.

    A graph raises when it runs, if one of its results has gone through the function that this returns.
    """
    with Bare():
        is_fine = (REFUSE_IF if is_tracing() else _refuse_if)(functorch.data_of(condition), message)
    return (
        (lambda result: result.where(is_fine.to(result.device), 0)) if is_tracing() else lambda result: result
    )
