"""What autograd's own graph of a function has that one node lacks, and where a caller could tell."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ftcheck._torch.autograd import hooks_of, observers_of, runs_users_backward
from ftcheck._torch.nodes import saved_by, sequence_number
from ftcheck._torch.tensors import kind_of
from ftcheck.errors import RematError

Edge = tuple[Any, int]  # a node, and which of its results


def _edge(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (get_gradient_edge(tensor).node, 0)


def _edges_below(tensors: Iterable[Tensor], oldest: int = 0) -> set[Edge]:
    """Those that their gradients flow along, but for the ones beyond nodes that are older than `oldest`."""
    edges: set[Edge] = set()
    stack: list[Any] = [each.grad_fn for each in tensors if each.grad_fn is not None]
    while stack:
        if sequence_number(node := stack.pop()) >= oldest:
            new = {edge for edge in node.next_functions if edge[0] is not None} - edges
            edges |= new
            stack += [after for after, _ in new]
    return edges


def extent(tensor: Tensor) -> tuple[int, int, int]:
    """The same for a tensor and its transpose."""
    return id(tensor.untyped_storage()), int(tensor.storage_offset()), tensor.numel()


class Edges(NamedTuple):
    """The shape of the autograd graph of some results."""

    leaves: set[int]  # the ids of those that get a gradient
    leaves_of: dict[int, set[int]]  # those that get one from each result
    saved: set[tuple[int, int, int]]  # the `extent` of each tensor that a node has saved
    has_custom_node: bool  # with a backward of the user's
    upstream: list[tuple[int, int]]  # pairs of results, where the second is computed from the first
    has_separate_results: bool  # two of them share no node, so each may have a backward pass of its own

    @classmethod
    def of(cls, results: Sequence[Tensor]) -> "Edges":
        tracked = {i: each for i, each in enumerate(results) if each.grad_fn is not None}
        below = {i: _edges_below([each]) for i, each in tracked.items()}
        nodes: list[set[Any]] = [
            {tracked[i].grad_fn, *(node for node, _ in edges)} for i, edges in below.items()
        ]
        everything: set[Any] = set().union(*nodes)
        leaves = {node for node in everything if hasattr(node, "variable")}
        return cls(
            {id(node.variable) for node in leaves},
            {i: {id(node.variable) for node in its & leaves} for i, its in zip(tracked, nodes, strict=True)},
            {extent(each) for node in everything for each in saved_by(node) if kind_of(each).dense},
            any(map(runs_users_backward, everything)),
            [(i, j) for i, each in tracked.items() for j in tracked if _edge(each) in below[j]],
            any(a & b <= leaves for a, b in combinations(nodes, 2)),
        )


def is_entangled(wanted: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether a gradient for one of `wanted` would pass through another input, or through a hook."""
    if any(each.retains_grad or hooks_of(each) for each in wanted):
        return True
    wanted = [each for each in wanted if each.requires_grad]
    oldest = min((sequence_number(each.grad_fn) if each.grad_fn else 0 for each in wanted), default=0)
    return not _edges_below(inputs, oldest).isdisjoint(map(_edge, wanted))


def refuse_observers(results: Sequence[Any], upstream: Sequence[tuple[int, int]], name: str) -> None:
    """A hook on a result would miss the part of its gradient that comes through a later result."""
    pairs = [(i, j) for i, j in upstream if results[i].grad_fn and results[j].grad_fn]
    watched = {i: observers_of(results[i]) for i, _ in pairs}

    def check(cotangents: Sequence[Tensor | None]) -> None:
        for i, j in pairs:
            if cotangents[j] is not None and watched[i]():
                raise RematError(
                    f"jit: a hook or retain_grad on result {i} of {name} would miss the gradient that comes "
                    f"through result {j}, which is computed from it. Compute that one outside the jit."
                )

    if pairs and (node := results[pairs[0][0]].grad_fn) is results[pairs[0][1]].grad_fn:
        node.register_prehook(check)
