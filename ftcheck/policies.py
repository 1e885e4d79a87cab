"""Policies say which results a region keeps. Everything else is recomputed in the backward pass.

A policy is any callable from an `OpCall` to a bool. The ones here are frozen data as well: they
compare, hash and pickle, and combine with `|`, `&` and `~`.
"""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ftcheck._torch import ops
from ftcheck._util.opcall import OpCall
from ftcheck._util.sizes import parse_size

__all__ = [
    "OpCall",
    "Policy",
    "memory_budget",
    "min_cut",
    "save_everything",
    "save_matmuls",
    "save_names",
    "save_nothing",
    "save_ops",
]


Predicate = Callable[[OpCall], bool]


class Policy(ABC):
    """The type of ftcheck's own policies. Combining one with a plain predicate gives another."""

    @abstractmethod
    def __call__(self, call: OpCall) -> bool:
        """Whether to keep the result of `call`."""

    def _by_op(self, op: ops.Op) -> bool | None:
        """The answer for every call of `op`, if there is one. It spares building an `OpCall`."""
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
    """`save_nothing` and `save_everything`."""

    keep: bool

    def __call__(self, call: OpCall) -> bool:
        return self.keep

    def __repr__(self) -> str:
        return "save_everything" if self.keep else "save_nothing"


@dataclass(frozen=True)
class Matmuls(Policy):
    """`save_matmuls`."""

    def __call__(self, call: OpCall) -> bool:
        return ops.is_matmul(call.op)

    _by_op = staticmethod(ops.is_matmul)

    def __repr__(self) -> str:
        return "save_matmuls"


@dataclass(frozen=True)
class Ops(Policy):
    """What `save_ops` returns."""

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
    """What `save_names` returns."""

    names: frozenset[str]

    def __call__(self, call: OpCall) -> bool:
        return not self.names.isdisjoint(call.names)

    def __repr__(self) -> str:
        return f"save_names({', '.join(map(repr, sorted(self.names)))})"


@dataclass(frozen=True)
class Custom(Policy):
    """A user's predicate, with its answers checked."""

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
    """`left | right`."""

    left: Policy
    right: Policy

    def __call__(self, call: OpCall) -> bool:
        return self.left(call) or self.right(call)

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"


@dataclass(frozen=True)
class Both(Policy):
    """`left & right`."""

    left: Policy
    right: Policy

    def __call__(self, call: OpCall) -> bool:
        return self.left(call) and self.right(call)

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"


@dataclass(frozen=True)
class Not(Policy):
    """`~inner`."""

    inner: Policy

    def __call__(self, call: OpCall) -> bool:
        return not self.inner(call)

    def __repr__(self) -> str:
        return f"~{self.inner!r}"


@dataclass(frozen=True)
class MinCut(Planner):
    """What `min_cut` returns."""

    save_ops: Ops
    save_names: Names
    recompute_ops: Ops
    recompute_names: Names

    def tag(self, call: OpCall) -> bool | None:
        """True for `save`, False for `recompute`. A name is more specific than an op, so it wins."""
        tags = (self.save_names, self.recompute_names, self.save_ops, self.recompute_ops)
        return next((i % 2 == 0 for i, tag in enumerate(tags) if tag(call)), None)

    def __call__(self, call: OpCall) -> bool:
        """What to hold until the cut is known. Any cut can be reached from these by cheap ops."""
        tag = self.tag(call)
        return ops.is_matmul(call.op) if tag is None else tag

    def __repr__(self) -> str:
        def tags(by_op: Ops, by_name: Names) -> str:
            packets = {str(op.overloadpacket) for op in by_op.overloads}
            return ", ".join([*sorted(packets), *map(repr, sorted(by_name.names))])

        groups = tags(self.save_ops, self.save_names), tags(self.recompute_ops, self.recompute_names)
        arguments = (
            f"{key}=[{group}]" for key, group in zip(("save", "recompute"), groups, strict=True) if group
        )
        return f"min_cut({', '.join(arguments)})"


@dataclass(frozen=True)
class Budget(Planner):
    """What `memory_budget` returns."""

    limit: int

    def __call__(self, call: OpCall) -> bool:
        return False  # no op decides on its own

    def __repr__(self) -> str:
        return f"memory_budget({self.limit})"


save_nothing: Policy = Always(False)
"""Keep only the region's inputs."""

save_everything: Policy = Always(True)
"""Keep whatever the backward pass needs, as if there were no `remat`."""

save_matmuls: Policy = Matmuls()
"""Keep the results of matrix products, convolutions and fused attention."""


def save_ops(*operators: object) -> Policy:
    """Keep the results of some ops.

    Args:
        *operators: Packets such as `torch.ops.aten.mm`, single overloads, or custom ops.

    Returns:
        A policy. If an op can never match, there is a warning too.

    >>> save_ops(torch.ops.aten.erf.default) | save_matmuls
    (save_ops(aten.erf.default) | save_matmuls)
    """
    return Ops(frozenset(overload for op in operators for overload in _matchable(op, "save_ops")))


def save_names(*names: str) -> Policy:
    """Keep the values that have one of some names.

    Args:
        *names: Names that were given by `checkpoint_name`.

    Returns:
        A policy.

    >>> ~save_names("attention")
    ~save_names('attention')
    """
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"save_names takes each name as a str of its own, got {name!r}")
    return Names(frozenset(names))


def min_cut(*, save: Iterable[object] = (), recompute: Iterable[object] = ()) -> Policy:
    """Keep the fewest bytes from which the backward pass can run without repeating a matmul.

    Convolutions and fused attention count as matmuls. Each tag is an op or a `checkpoint_name`.

    Args:
        save: Always kept, if the backward pass depends on it.
        recompute: Never kept, and repeated even if it is a matmul.

    Returns:
        A policy for a whole region, which does not combine with others.

    >>> min_cut(recompute=["scores"])
    min_cut(recompute=['scores'])
    """
    parts: list[tuple[frozenset[ops.Op], frozenset[str]]] = []
    for tags in (save, recompute):
        is_one = isinstance(tags, str) or not isinstance(tags, Iterable) or ops.overloads(tags)
        listed = [tags] if is_one else list(tags)
        overloads = (op for tag in listed if not isinstance(tag, str) for op in _matchable(tag, "min_cut"))
        parts.append((frozenset(overloads), frozenset(tag for tag in listed if isinstance(tag, str))))
    (save_ops, save_names), (recompute_ops, recompute_names) = parts
    if both := sorted(map(str, (save_ops & recompute_ops) | (save_names & recompute_names))):
        raise ValueError(f"min_cut: {both[0]} is tagged both save and recompute")
    return MinCut(Ops(save_ops), Names(save_names), Ops(recompute_ops), Names(recompute_names))


def memory_budget(limit: float | str) -> Policy:
    """Keep as much as lets the region's forward and backward passes peak within a limit.

    Args:
        limit: A number of bytes, or text such as "2GiB", "2 GB", "512mb" or "1.5G". It covers what those passes
            allocate, gradients included, and not the region's inputs.

    Returns:
        A policy for a whole region, which does not combine with others.

    Note:
        The first call has no plan, and may run a part of the forward pass twice. Later calls reuse one of 32
        plans. Temporaries are estimated from the graph, so a custom backward that allocates a lot can
        overshoot. At second order it bounds only what is kept and replayed, and warns if that may not be
        enough.

    >>> memory_budget("1.5 KiB")
    memory_budget(1536)
    """
    return Budget(parse_size(limit))


def _matchable(op: object, caller: str) -> list[ops.Op]:
    """The overloads of `op`, with a warning if a region can never record one."""
    overloads = ops.overloads(op)
    if not overloads:
        raise TypeError(f"{caller} takes ops such as torch.ops.aten.mm, each on its own, got {op!r}")
    usual = [overload for overload in overloads if not ops.is_out_variant(overload)] or overloads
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
