"""`remat`, and the two ways to tell it about a function's insides."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import nn

from ftcheck._tape import scopes
from ftcheck._tape.ops import opclass
from ftcheck._torch import ops
from ftcheck._transforms.common import check_callable
from ftcheck._transforms.copies import copyable, mark_caller, split_caller
from ftcheck._transforms.lowering import NotCompiled, can_lower, lowered
from ftcheck._transforms.refusals import explaining_refusals
from ftcheck._util.interrupts import entry_point
from ftcheck._util.modules import caller_of, with_caller, without_caller
from ftcheck._util.trees import Flat
from ftcheck.policies import Policy, Predicate, as_policy, save_nothing

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


@entry_point
def _on_tape(fn: Callable[..., R], policy: Policy, verify: bool, args: Any, kwargs: Any) -> R:
    with explaining_refusals():
        return scopes.run(fn, policy, verify, args, kwargs)


def rematerialize(fn: Callable[..., R], policy: Policy, verify: bool, args: Any, kwargs: Any) -> R:
    """Call `fn` in a region."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    if can_lower(policy, verify):
        try:
            return lowered(fn, policy, args, kwargs)  # type: ignore[no-any-return]
        except NotCompiled:
            pass
    return _on_tape(fn, policy, verify, args, kwargs)


class InRegion(NamedTuple):
    """How `remat(module)` calls `forward`. Stored models name this class."""

    policy: Policy
    verify: bool

    def __call__(self, forward: Any, args: Any, kwargs: Any) -> Any:
        return rematerialize(forward, self.policy, self.verify, args, kwargs)


@overload
def remat(fn: M, *, policy: Predicate = ..., verify: bool = ...) -> M: ...
@overload
def remat(fn: Callable[P, R], *, policy: Predicate = ..., verify: bool = ...) -> Callable[P, R]: ...
@overload
def remat(*, policy: Predicate = ..., verify: bool = ...) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
@copyable
def remat(fn: Any = ..., *, policy: Predicate = save_nothing, verify: bool = False) -> Any:
    """Make `fn` recompute its intermediate results in the backward pass, instead of keeping them.

    The Python of `fn` runs once. Its ops are recorded, and the backward pass replays those that it
    needs. Values, gradients, side effects and the random stream are those of `fn`, or `RematError`
    says why they cannot be.

    Args:
        fn: A function, method or module. Leave it out to get a decorator.
        policy: Which results to keep after all.
        verify: Checksum what each op reads, and raise at the first difference in the replay. Slow.

    Returns:
        A function with the signature of `fn`. For a module, a module that shares its state and hooks.

    Note:
        An op obeys the policy of its innermost region, and what that keeps is kept or recomputed by the
        region around it. A custom Function in torch ops is recomputed on the CPU and on CUDA, and kept
        elsewhere. Kept tensors go through enclosing saved-tensor hooks, such as `save_on_cpu`, as the
        outermost region exits. Inside a gradient transform, those hooks get nothing else. Several backward
        passes may share a graph.

        If `.data` changes a saved result after its region, `remat` gives the derivative of what was computed,
        and plain autograd does not. Values can differ by rounding where torch takes another path under a
        dispatch mode. A replay briefly sets the default dtype and backend flags of its op, which other
        threads can see.

        On CUDA it adds no wait for the device, except for `verify`, a replayed blocking copy, or a checksum
        after a kernel has asked for a writable pointer. What a raw kernel touches is kept, and so are the
        indices of `sort`, `topk` and `argmax`, and random results in a CUDA graph's capture.

        Under `torch.compile`, a first-order region whose policy depends only on ops becomes tags for torch's
        partitioner. Any other breaks the graph. Dynamo's "eager" back end runs torch's own checkpoint on
        those tags, which raises if the region writes to a buffer or a kept value.

    >>> from ftcheck import grad
    >>> f = remat(lambda x: x.sin().exp())
    >>> grad(remat(grad(f)))(torch.tensor(0.0))
    tensor(1.)
    """
    checked = as_policy(policy)
    if not isinstance(verify, bool):
        raise TypeError(f"remat: verify must be a bool, got {verify!r}")
    if fn is ...:
        return functools.partial(remat, policy=checked, verify=verify)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(remat(fn.__func__, policy=checked, verify=verify))
    if isinstance(fn, Policy):
        raise TypeError(f"remat: fn is a policy; pass it by keyword, as remat(policy={fn!r})")
    if isinstance(fn, type):
        raise TypeError(
            f"remat: fn is the class {fn.__name__}; wrap an instance, or decorate its forward method"
        )
    check_callable(fn, "remat")

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        return rematerialize(fn, checked, verify, args, kwargs)

    if torch.compiler.is_dynamo_compiling():
        return rematerialized
    if isinstance(fn, nn.Module):
        return with_caller(fn, InRegion(checked, verify))
    return mark_caller(functools.update_wrapper(rematerialized, fn, updated=()), fn, InRegion(checked, verify))


def split_region(fn: Any) -> tuple[Any, InRegion | None]:
    """What `remat` was given and how it calls that, if `fn` is its result."""
    if isinstance(caller := caller_of(type(fn)), InRegion):
        return without_caller(fn), caller
    return split_caller(fn, InRegion)


def checkpoint_name(tree: T, name: str) -> T:
    """Name some tensors, for `save_names` and `min_cut` to find.

    Args:
        tree: A tensor or a pytree. A view names its whole storage.
        name: Any string. Many values may share one.

    Returns:
        `tree` itself.

    >>> from ftcheck import grad, save_names
    >>> f = lambda x: checkpoint_name(x.erf(), "costly").sin()
    >>> grad(remat(f, policy=save_names("costly")))(torch.tensor(0.0))
    tensor(1.1284)
    """
    if not isinstance(name, str):
        raise TypeError(f"checkpoint_name: name must be a str, got {type(name).__name__}")
    if not torch.compiler.is_dynamo_compiling():  # a policy with names keeps its region out of the graph
        for tensor in Flat(tree, "tree").tensors:
            scopes.give_name(tensor, name)
    return tree


def declare_pure(op: T) -> T:
    """Promise that a custom op can be recomputed. Without this, its results are kept.

    Args:
        op: A `torch.library.custom_op`, or one of `torch.ops`. Its results must depend on its arguments alone,
            with no random numbers, and it must have no effect besides the writes that its schema lists.

    Returns:
        `op` itself, so that this also works as a decorator.

    >>> @declare_pure
    ... @torch.library.custom_op("example::twice", mutates_args=())
    ... def twice(x: torch.Tensor) -> torch.Tensor:
    ...     return 2 * x
    """
    overloads = ops.overloads(op)
    if not overloads:
        raise TypeError(f"declare_pure: op must be a torch.library.custom_op or one of torch.ops, got {op!r}")
    if any(variant.namespace == "aten" for variant in overloads):
        raise ValueError(f"declare_pure: {op} is one of torch's own ops, which ftcheck already knows")
    for variant in overloads:
        opclass.declare_pure(variant)
    return op
