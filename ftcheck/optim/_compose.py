"""What goes around an optimizer: clipping, a chain of several, and the step itself."""

import math
from typing import Any

from ftcheck._rules.forms.precision import wide
from ftcheck.optim._leaves import Optimizer, counterparts, inexact_leaves
from ftcheck.optim._numbers import Scalar, checked, like, root


def clip_by_global_norm(max_norm: Scalar) -> Optimizer:
    """Scale all gradients down together, as `torch.nn.utils.clip_grad_norm_` does, with every derivative.

    Args:
        max_norm: The largest 2-norm that the gradients may have, taken as one vector.

    Returns:
        An `Optimizer` to put first in a `chain`. It returns half-precision gradients in float32.

    >>> clip_by_global_norm(1.0).update([torch.tensor(3.0), torch.tensor(4.0)], ())[0]
    [tensor(0.6000), tensor(0.8000)]
    """
    max_norm = checked(max_norm, "clip_by_global_norm: max_norm")

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, tuple[()]]:
        flat = inexact_leaves(gradients, "gradients", "clip_by_global_norm")
        tensors = list(map(wide, flat.tensors))
        if not tensors or (isinstance(max_norm, float) and max_norm == math.inf):
            return flat.rebuild(tensors), ()
        squares = [(tensor * tensor.conj()).real.sum().to(tensors[0].device) for tensor in tensors]
        norm = root(sum(squares[1:], squares[0]))
        scale = (like(max_norm, norm) / (norm + 1e-6)).clamp_max(1)
        return flat.rebuild(tensor * like(scale, tensor) for tensor in tensors), ()

    return Optimizer(lambda params: (), update)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Hand the updates of each optimizer to the next, as its gradients.

    Args:
        *optimizers: Pairs of `init` and `update`.

    Returns:
        An `Optimizer` whose state is a tuple of theirs.

    >>> from ftcheck.optim import sgd
    >>> optimizer, weight = chain(clip_by_global_norm(1.0), sgd(0.1)), torch.tensor(5.0)
    >>> optimizer.update(weight, optimizer.init(weight))[0]
    tensor(-0.1000)
    """
    for i, optimizer in enumerate(optimizers):
        if not all(callable(getattr(optimizer, name, None)) for name in Optimizer._fields):
            raise TypeError(
                f"chain: argument {i} must have an init and an update, got {type(optimizer).__name__}"
            )
    inits, updates = (tuple(getattr(optimizer, name) for optimizer in optimizers) for name in Optimizer._fields)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, tuple[Any, ...]]:
        if not isinstance(state, tuple | list) or len(state) != len(updates):
            raise TypeError(f"chain: state must be one from this optimizer, a tuple of {len(updates)}")
        states = []
        for its_update, its_state in zip(updates, state, strict=True):
            gradients, its_state = its_update(gradients, its_state, params)
            states.append(its_state)
        return gradients, tuple(states)

    return Optimizer(lambda params: tuple(init(params) for init in inits), update)


def apply_updates(params: Any, updates: Any) -> Any:
    """Add the updates to the parameters, and write to neither.

    Args:
        params: A pytree of tensors.
        updates: A pytree with the same key paths and shapes.

    Returns:
        A pytree like `params`, with its dtypes.

    >>> apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([1.0, -1.0])})
    {'w': tensor([2., 0.])}
    """
    flat = inexact_leaves(params, "params", "apply_updates")
    pairs = zip(flat.tensors, counterparts(flat, updates, "updates", "apply_updates"), strict=True)
    return flat.rebuild((wide(param) + update).to(param.dtype) for param, update in pairs)
