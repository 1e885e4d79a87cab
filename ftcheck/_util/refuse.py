"""Raise if a tensor says so, in a captured graph too."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing
from ftcheck.errors import RematError

_library = torch.library.Library("ftcheck", "FRAGMENT")


_MOST_NAMED = 8


def name_examples(is_chosen: Tensor) -> str:
    """Such as " for examples 2, 5", from a mask with a dimension for each vmap. Empty if it has none."""
    if not is_chosen.dim():
        return ""
    indices = is_chosen.nonzero().tolist()
    names = [str(index[0] if len(index) == 1 else tuple(index)) for index in indices[:_MOST_NAMED]]
    more = f" and {len(indices) - len(names)} more" if len(indices) > len(names) else ""
    return f" for example{'s' * (len(indices) > 1)} {', '.join(names)}{more}"


def _refuse_if(condition: Tensor, message: str, values: Tensor | None = None) -> Tensor:
    if not condition.is_meta and condition.any():
        worst = "" if values is None else f"{values[condition].max():.2g}{name_examples(condition)}"
        raise RematError(message.replace("{values}", worst))
    return condition.new_ones(())


_library.define("refuse_if(Tensor condition, str message, Tensor? values=None) -> Tensor")
_library.impl("refuse_if", _refuse_if, "CompositeExplicitAutograd")
torch.library.register_fake("ftcheck::refuse_if", lambda condition, *_: condition.new_empty(()), lib=_library)
REFUSE_IF = torch.ops.ftcheck.refuse_if.default


def refusing_if(condition: Tensor, message: str, values: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Raise if `condition` holds anywhere, for any example. The largest such of `values` goes in `{values}`.

    A graph raises when it runs, if one of its results has gone through the function that this returns.
    """
    with Bare():
        is_fine = (REFUSE_IF if is_tracing() else _refuse_if)(functorch.data_of(condition), message, values)
    return (
        (lambda result: result.where(is_fine.to(result.device), 0)) if is_tracing() else lambda result: result
    )
