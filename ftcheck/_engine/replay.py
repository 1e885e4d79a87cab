"""Run part of the tape again, without autograd, freeing each value after its last use."""

import math
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ftcheck._engine import settings
from ftcheck._engine.kept import Kept, Loaded, describe
from ftcheck._engine.layout import Layout, checksum, copy_storage, copy_view
from ftcheck._engine.sites import Site
from ftcheck._engine.tape import Node, Ref, Value, results_of
from ftcheck._torch import ops
from ftcheck._torch.dispatch import versioning
from ftcheck.errors import RematError

_ORDER = attrgetter("order")


class Plan:
    """The nodes that some values depend on, back to the values that `is_source` accepts."""

    def __init__(self, is_source: Callable[[Value], bool]) -> None:
        self._is_source = is_source
        self._seen: set[Value] = set()
        self.nodes: dict[Node, list[Value]] = {}  # with the results that are needed of each
        self.sources: list[Value] = []
        self.constants: list[Kept] = []
        self.uses: dict[Value, int] = {}
        self.streams: set[torch.Stream] = set()
        self.oldest: float = math.inf

    def add(self, wanted: Value) -> None:
        stack = [wanted]
        while stack:
            value = stack.pop()
            if value in self._seen:
                continue
            self._seen.add(value)
            node = value.node
            if self._is_source(value) or node is None:
                self.sources.append(value)
            elif node in self.nodes:
                self.nodes[node].append(value)
            else:
                self.nodes[node] = [value]
                self.oldest = min(self.oldest, node.order)
                if node.settings.stream is not None:
                    self.streams.add(node.settings.stream)
                for operand in node.operands:
                    if type(operand) is Ref:
                        self.uses[operand.value] = self.uses.get(operand.value, 0) + 1
                        stack.append(operand.value)
                    elif type(operand) is Kept:
                        self.constants.append(operand)

    def load_kept(self, values: dict[Value, Tensor], loaded: Loaded) -> None:
        """Add to `values` the sources that it lacks, which are kept."""
        for value in self.sources:
            if value not in values:
                assert value.kept is not None
                values[value] = value.kept.load_storage(loaded)

    def run(self, values: dict[Value, Tensor], wanted: Collection[Value], loaded: Loaded) -> None:
        """Turn `values`, which holds the sources, into one that holds what is wanted."""
        uses, borrowed = self.uses, set(self.sources)
        for stream in self.streams:
            settings.wait_for(stream)
        with versioning(False):
            for node in sorted(self.nodes, key=_ORDER):
                bases = {}
                for operand in node.operands:
                    if type(operand) is Ref:
                        value = operand.value
                        bases[value] = values[value]
                        uses[value] -= 1
                        if not uses[value] and value not in wanted:
                            del values[value]
                if node.written:
                    for value in {each.value for i in node.written if type(each := node.operands[i]) is Ref}:
                        if value in values or value in borrowed:  # someone still needs the old contents
                            bases[value] = copy_storage(bases[value])
                _run_node(node, self.nodes[node], bases, values, loaded)


def _run_node(
    node: Node, needed: list[Value], bases: dict[Value, Tensor], values: dict[Value, Tensor], loaded: Loaded
) -> None:
    tensors = [_tensor_for(node, i, bases, loaded) for i in range(len(node.operands))]
    args, kwargs = node.arguments.fill(tensors)
    if differences := node.settings.differences():
        with settings.restored(differences):
            output = _call(node, args, kwargs)
    else:
        output = _call(node, args, kwargs)
    results = results_of(output)
    for value in needed:
        index = value.index
        values[value] = tensors[~index] if index < 0 else _as_recorded(results[index], value, node)


def _call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return node.call(*args, **kwargs) if node.draw is None else node.draw.repeat(args, kwargs)


def _tensor_for(node: Node, position: int, bases: dict[Value, Tensor], loaded: Loaded) -> Tensor:
    operand = node.operands[position]
    if isinstance(operand, Ref):
        tensor = operand.layout.view(bases[operand.value])
        if operand.checksum is not None:
            verify(operand, tensor, node.site)
        return tensor
    if isinstance(operand, Layout):
        return torch.empty_strided(operand.shape, operand.stride, dtype=operand.dtype, device="meta")
    tensor = operand.load(loaded)
    if operand.checksum is not None and checksum(tensor) != operand.checksum:
        raise RematError(
            f"verify: the {describe(tensor)} that {node.op} reads at {node.site} has changed since "
            "the forward pass, by a write that autograd cannot see (.data, numpy, a fused optimizer or "
            "a raw kernel). Pass the region a clone(), or move the write after the backward pass."
        )
    return copy_view(tensor) if position in node.written else tensor


def _as_recorded(result: Tensor | None, value: Value, node: Node) -> Tensor:
    if result is None or result.shape != value.layout.shape or result.dtype != value.layout.dtype:
        got = "nothing" if result is None else f"a {describe(result)}"
        raise RematError(
            f"{node.op} at {node.site} gave a {describe(value.layout)} in the forward pass, and "
            f"{got} when recomputed. Find the cause with "
            f"remat(..., verify=True), or keep its result with policy=save_ops(torch.ops.{node.op})."
        )
    return value.layout.conform(result)


def verify(ref: Ref, tensor: Tensor, used_at: Site) -> None:
    """Check a value against the checksum that was taken when the forward pass used it."""
    if checksum(tensor) == ref.checksum:
        return
    node = ref.value.node
    if node is not None and ops.is_workspace(node.op, tensor):
        return
    if node is None or ref.value.kept is not None:
        raise RematError(
            f"verify: a kept {describe(tensor)}, used at {used_at}, has changed since the forward pass, by a "
            "write that autograd cannot see. Write to a clone(), or move the write after the backward pass."
        )
    raise RematError(
        f"verify: {node.op} at {node.site} gave a different {describe(tensor)} when recomputed. Either it is "
        "not deterministic, or a raw kernel wrote to its result. "
        f"Keep the result with policy=save_ops(torch.ops.{node.op})."
    )
