"""Policies say which results a region keeps. Everything else is recomputed in the backward pass.

A policy is any callable from an `OpCall` to a bool. The ones here are frozen data as well: they
compare, hash and pickle, and combine with `|`, `&` and `~`.
"""

import inspect
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ftcheck._torch import ops
from ftcheck._torch.ops import aten

__all__ = ["OpCall", "Policy", "save_everything", "save_matmuls", "save_names", "save_nothing", "save_ops"]


@dataclass(slots=True)
class OpCall:
    """One op that ran in a region, as a policy sees it.

    Ops are seen below autograd and `vmap`: `nn.Linear` is `aten.addmm` or `aten.mm`, and shapes
    include the batch dimensions.
    """

    op: ops.Op
    """The overload, such as `torch.ops.aten.mm.default`."""
    shapes: tuple[torch.Size, ...]
    """The shape of each result."""
    bytes: int
    """The size of all results together."""
    names: frozenset[str]
    """What `checkpoint_name` has called the result so far."""
    _arguments: Callable[[], tuple[list[Any], dict[str, Any]]] = field(repr=False)  # shapes for tensors
    _batch_size: int | None = field(repr=False)

    @property
    def input_shapes(self) -> tuple[torch.Size, ...]:
        """The shape of each tensor argument."""
        args, kwargs = self._arguments()
        flat = (each for arg in (*args, *kwargs.values()) for each in (arg if type(arg) is list else [arg]))
        return tuple(each for each in flat if isinstance(each, torch.Size))

    @property
    def flops(self) -> int:
        """torch's count for matmuls, convolutions and attention; otherwise one for each element."""
        args, kwargs = self._arguments()
        if formula := flop_registry.get(self.op.overloadpacket):
            return int(
                formula(*args, **kwargs, out_val=self.shapes[0] if len(self.shapes) == 1 else self.shapes)
            )
        if "attention" in self.op.name():  # torch counts it on CUDA only
            query, key, value = args[1:4] if "backward" in self.op.name() else args[:3]
            return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))
        return max(map(math.prod, (*self.shapes, *self.input_shapes)))

    def could_be(self, op: ops.Op) -> bool:
        """Whether this is a call of `op`, or what `vmap` or forward mode turned one into."""
        if self.op is op or _WITH_TENSOR.get(self.op) is op:
            return True
        if self._batch_size is None or op not in _UNBATCHED_PRODUCTS or self.op not in _BATCHED_PRODUCTS:
            return False
        return self.op is not aten.bmm.default or self.shapes[0][0] <= self._batch_size


_WITH_TENSOR = {op.Scalar: op.Tensor for op in (aten.mul, aten.div)}
_UNBATCHED_PRODUCTS = {op.default for op in (aten.mm, aten.addmm, aten.mv, aten.addmv, aten.dot)}
_BATCHED_PRODUCTS = {op.default for op in (aten.mm, aten.mv, aten.bmm)}

Predicate = Callable[[OpCall], bool]


class Policy(ABC):
    """The type of ftcheck's own policies. Combining one with a plain predicate gives another."""

    @abstractmethod
    def __call__(self, call: OpCall) -> bool:
        """Whether to keep the result of `call`."""

    def _by_op(self, op: ops.Op) -> bool | None:
        """The answer for every call of `op`, or None if it depends on the call."""
        return None

    def __or__(self, other: Predicate) -> "Policy":
        return Either(_part(self), _part(other))

    def __ror__(self, other: Predicate) -> "Policy":
        return Either(_part(other), _part(self))

    def __and__(self, other: Predicate) -> "Policy":
        return Both(_part(self), _part(other))

    def __rand__(self, other: Predicate) -> "Policy":
        return Both(_part(other), _part(self))

    def __invert__(self) -> "Policy":
        return Not(_part(self))

    def __bool__(self) -> bool:
        raise TypeError("combine policies with |, & and ~, not with `or`, `and` and `not`")


class Planner(Policy):
    """A policy that chooses for a whole region at once, and so does not combine with others."""


def _part(policy: object) -> Policy:
    if isinstance(policy, Planner):
        raise TypeError(f"policy {policy!r} plans a whole region and cannot be combined; min_cut takes tags")
    return as_policy(policy)


@dataclass(frozen=True)
class Always(Policy):
    keep: bool

    def __call__(self, call: OpCall) -> bool:
        return self.keep

    def _by_op(self, op: ops.Op) -> bool:
        return self.keep

    def __repr__(self) -> str:
        return "save_everything" if self.keep else "save_nothing"


@dataclass(frozen=True)
class Matmuls(Policy):
    def __call__(self, call: OpCall) -> bool:
        return ops.is_matmul(call.op)

    def _by_op(self, op: ops.Op) -> bool:
        return ops.is_matmul(op)

    def __repr__(self) -> str:
        return "save_matmuls"


@dataclass(frozen=True)
class Ops(Policy):
    overloads: frozenset[ops.Op]

    def __call__(self, call: OpCall) -> bool:
        return any(map(call.could_be, self.overloads))

    def __repr__(self) -> str:
        is_whole = lambda packet: self.overloads.issuperset(ops.overloads(packet))
        names = {str(op.overloadpacket if is_whole(op.overloadpacket) else op) for op in self.overloads}
        return f"save_ops({', '.join(sorted(names))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _ops_named, (sorted(map(str, self.overloads)),)  # overloads do not pickle


def _ops_named(names: list[str]) -> Ops:
    parts = (name.split(".") for name in names)
    return Ops(frozenset(getattr(getattr(getattr(torch.ops, a), b), c) for a, b, c in parts))


@dataclass(frozen=True)
class Names(Policy):
    names: frozenset[str]

    def __call__(self, call: OpCall) -> bool:
        return not self.names.isdisjoint(call.names)

    def __repr__(self) -> str:
        return f"save_names({', '.join(map(repr, sorted(self.names)))})"


@dataclass(frozen=True)
class Custom(Policy):
    predicate: Predicate

    def __call__(self, call: OpCall) -> bool:
        keep = self.predicate(call)
        if keep not in (True, False):
            raise TypeError(f"policy {self!r} must return a bool, but returned {keep!r} for {call.op}")
        return keep

    def __repr__(self) -> str:
        return getattr(self.predicate, "__name__", repr(self.predicate))

    def __hash__(self) -> int:
        return hash(type(self.predicate))  # a predicate need not be hashable


@dataclass(frozen=True)
class Either(Policy):
    left: Policy
    right: Policy

    def __call__(self, call: OpCall) -> bool:
        return self.left(call) or self.right(call)

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"


@dataclass(frozen=True)
class Both(Policy):
    left: Policy
    right: Policy

    def __call__(self, call: OpCall) -> bool:
        return self.left(call) and self.right(call)

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"


@dataclass(frozen=True)
class Not(Policy):
    inner: Policy

    def __call__(self, call: OpCall) -> bool:
        return not self.inner(call)

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


save_nothing: Policy = Always(False)
"""Keep only the region's inputs."""

save_everything: Policy = Always(True)
"""Keep whatever the backward pass needs, as if there were no `remat`."""

save_matmuls: Policy = Matmuls()
"""Keep the results of matrix products, convolutions and fused attention."""


def save_ops(*operators: object) -> Policy:
    """Keep the results of these ops: packets such as `torch.ops.aten.mm`, or single overloads.

    >>> save_ops(torch.ops.aten.erf.default) | save_matmuls
    (save_ops(aten.erf.default) | save_matmuls)
    """
    return Ops(frozenset(each for op in operators for each in matchable_overloads(op, "save_ops")))


def save_names(*names: str) -> Policy:
    """Keep the values that `checkpoint_name` gave one of these names.

    >>> ~save_names("attention")
    ~save_names('attention')
    """
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"save_names takes each name as a str of its own, got {name!r}")
    return Names(frozenset(names))


def matchable_overloads(op: object, caller: str) -> list[ops.Op]:
    """The overloads of `op`, with a warning if a region can never record one."""
    overloads = ops.overloads(op)
    if not overloads:
        raise TypeError(f"{caller} takes ops such as torch.ops.aten.mm, each on its own, got {op!r}")
    usual = [each for each in overloads if not ops.is_out_variant(each)] or overloads
    if all(map(ops.is_view, usual)):
        reason = "it makes a view, which has no memory of its own"
    elif not any(map(ops.reaches_modes, usual)):
        reason = "torch splits it into other ops first"
    else:
        return overloads
    advice = "Use save_matmuls, the ops that it runs, or checkpoint_name with save_names."
    warnings.warn(f"{caller}: {op} can never match, because {reason}. {advice}", stacklevel=4)
    return overloads


def as_policy(policy: object) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if policy is save_ops or policy is save_names:
        raise TypeError(f"policy must be a policy; call {policy.__name__}(...) to make one")
    if ops.overloads(policy):
        raise TypeError(f"policy must be a policy, not an op; use save_ops({policy})")
    if not callable(policy) or isinstance(policy, type) or not _takes_one_argument(policy):
        raise TypeError(
            f"policy must be a policy such as ftcheck.save_matmuls, or a function from an OpCall to a bool; "
            f"got {policy!r}"
        )
    return Custom(policy)


def _takes_one_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def names_in(policy: Policy) -> Iterator[str]:
    """Every name that `policy` looks for."""
    if isinstance(policy, Names):
        yield from policy.names
    for part in vars(policy).values():
        if isinstance(part, Policy):
            yield from names_in(part)
