"""Take a tensor of Taylor mode apart into its value and its stack, and put those together again.

The stack is the batch of the vmap just outside the jvp at `level`. Any vmaps inside that jvp stay around both.
"""

from torch import Tensor

from ftcheck._program.call import unexpanded
from ftcheck._torch import functorch
from ftcheck._torch.tensors import is_zero_tensor


def has_a_stack(tensor: Tensor, level: int) -> bool:
    layers = (layer for layer in functorch.layers(tensor) if functorch.level_of(layer) == level)
    return any(functorch.tangent_of(layer) is not None for layer in layers)


def split(tensor: Tensor, level: int, rows: int) -> tuple[Tensor, Tensor | None]:
    if (its := functorch.level_of(tensor := functorch.unwrap_dead(tensor))) > level:
        (value, stack), dim = split(functorch.unwrap(tensor), level, rows), functorch.batch_dim(tensor)
        stack = None if stack is None else functorch.wrap_batched(stack, dim + 1, its)
        return functorch.wrap_batched(value, dim, its), stack
    if its < level or (tangent := functorch.tangent_of(tensor)) is None:
        return tensor, None
    if is_zero_tensor(tangent := _below(tangent, level)):
        return functorch.unwrap(tensor), None
    return functorch.unwrap(tensor), _batch_first(tangent, level - 1, rows)


def join(value: Tensor, stack: Tensor, level: int) -> Tensor:
    if (its := max(functorch.level_of(value), functorch.level_of(stack))) > level:
        size = functorch.vmap_levels()[its][0]
        value, stack = _batch_first(value, its, size), _batch_first(stack, its, size)
        with functorch.down_to(its - 1):
            return functorch.wrap_batched(join(value, stack.transpose(0, 1), level), 0, its)
    with functorch.down_to(level - 1):
        value, tangent = (
            unexpanded(_below(value, level)),
            functorch.wrap_batched(_below(stack, level), 0, level - 1),
        )
    return functorch.with_tangent(
        functorch.wrap_tracking(value, level), functorch.wrap_tracking(tangent, level)
    )


def _below(tensor: Tensor, level: int) -> Tensor:
    return functorch.unwrap(tensor) if functorch.level_of(tensor) == level else tensor


def _batch_first(tensor: Tensor, level: int, size: int) -> Tensor:
    with functorch.down_to(level - 1):
        if functorch.level_of(tensor) != level:
            return tensor.expand(size, *tensor.shape)
        return functorch.unwrap(tensor).movedim(functorch.batch_dim(tensor), 0)
