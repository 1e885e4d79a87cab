"""What autograd's own graph of a function has that one node lacks, and where a caller could tell."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor

from ftcheck._torch.autograd import hooks_of, runs_users_backward
from ftcheck._torch.nodes import edge_of, edges_below, paths_between, saved_by, sequence_number
from ftcheck._torch.tensors import kind_of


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
        tracked = {i: result for i, result in enumerate(results) if result.grad_fn is not None}
        below = {i: edges_below([result]) for i, result in tracked.items()}
        nodes: list[set[Any]] = [
            {tracked[i].grad_fn, *(node for node, _ in edges)} for i, edges in below.items()
        ]
        everything: set[Any] = set().union(*nodes)
        leaves = {node for node in everything if hasattr(node, "variable")}
        return cls(
            {id(node.variable) for node in leaves},
            {i: {id(node.variable) for node in its & leaves} for i, its in zip(tracked, nodes, strict=True)},
            {extent(tensor) for node in everything for tensor in saved_by(node) if kind_of(tensor).dense},
            any(map(runs_users_backward, everything)),
            paths_between(results),
            any(a & b <= leaves for a, b in combinations(nodes, 2)),
        )


def is_entangled(wanted: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether a gradient for one of `wanted` would pass through another input, or through a hook."""
    if any(tensor.retains_grad or hooks_of(tensor) for tensor in wanted):
        return True
    wanted = [tensor for tensor in wanted if tensor.requires_grad]
    oldest = min((sequence_number(tensor.grad_fn) if tensor.grad_fn else 0 for tensor in wanted), default=0)
    return not edges_below(inputs, oldest).isdisjoint(map(edge_of, wanted))
