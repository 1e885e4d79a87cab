"""Estimate what a backward pass will allocate besides its saved tensors, from its autograd graph."""

import heapq
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.nodes import cotangent_bytes, sequence_number, temporaries


def backward_profile(outputs: Sequence[Tensor], first_node: int) -> list[tuple[int, int]]:
    """For each node back to `first_node`: its sequence number, and the bytes in use as it runs."""
    tracked = (layer for tensor in outputs for layer in functorch.layers(tensor) if layer.grad_fn is not None)
    roots = [(max(functorch.level_of(tensor), 0), tensor) for tensor in tracked]
    level = max((level for level, _ in roots), default=0)
    # Shapes at a level leave out the batches and the tangents of the transforms around it.
    with functorch.down_to(level):
        scale = (functorch.batch_size() or 1) * 2 ** len(functorch.jvp_levels())

    waiting: dict[Any, dict[int, int]] = {}  # the cotangents that each node has received
    queue: list[tuple[int, int, Any]] = []

    def deliver(node: Any, position: int, size: int) -> int:
        """Returns how much more is held. A second cotangent is added to the first."""
        if node not in waiting and first_node <= (number := sequence_number(node)) and node.next_functions:
            heapq.heappush(queue, (-number, id(node), node))
        received = waiting.setdefault(node, {})
        held, received[position] = received.get(position, 0), size
        return size - held

    live = sum(
        deliver(t.grad_fn, t.output_nr, cotangent_bytes(t.grad_fn, t.output_nr))
        for at, t in roots
        if at == level
    )
    profile = []
    while queue:
        negated, _, node = heapq.heappop(queue)
        edges = [(after, i, cotangent_bytes(after, i)) for after, i in node.next_functions if after is not None]
        sizes = [size for _, _, size in edges]
        temporary = temporaries(node) * max(*sizes, *waiting[node].values(), 0)
        profile.append((-negated, scale * (live + sum(sizes) + temporary)))
        live += sum(deliver(*edge) for edge in edges) - sum(waiting.pop(node).values())
    return profile
