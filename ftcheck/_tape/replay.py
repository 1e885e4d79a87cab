"""Run part of the tape again, without autograd, freeing each value after its last use."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ftcheck._tape.dependencies import Dependencies
from ftcheck._tape.memory.checksums import raise_overwritten
from ftcheck._tape.memory.kept import Loaded
from ftcheck._tape.memory.layout import Layout, copy_storage, copy_view, crc
from ftcheck._tape.ops import settings
from ftcheck._tape.storages import Slot, Storages, disarm_all, rearm_all
from ftcheck._tape.tape import Node, Ref, Value, results_of
from ftcheck._torch import ops
from ftcheck._torch.compilers.tracing import marking_replays
from ftcheck._torch.dispatch import versioning
from ftcheck._torch.tensors import kind_of, record_stream
from ftcheck._util.sites import Site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError


class Replay(Dependencies):
    """The nodes behind some values, and the means to run them.

    A value whose storage is still alive in `storages` is borrowed from there. `values` gets a tensor for
    each source, and ends up with one for each value that is wanted.
    """

    def __init__(
        self, storages: Storages | None, values: dict[Value, Tensor], is_source: Callable[[Value], bool]
    ) -> None:
        borrowed: dict[Value, Slot] = {}

        def is_at_hand(value: Value) -> bool:  # not a method, as `self` would then be in a cycle
            if storages is not None and (found := storages.borrow(value)) is not None:
                values[value], borrowed[value] = found
            return value in borrowed or is_source(value)

        super().__init__(is_at_hand)
        self.values, self.borrowed = values, borrowed

    def bring_back(self, loaded: Loaded) -> None:
        """Run the user's unpack hooks on what is kept. Unlike the steps after it, this cannot be `Bare`."""
        for kept in (*self.constants, *(value.kept for value in self.sources if value not in self.values)):
            if kept is not None:
                kept.bring_back(loaded)

    def load_kept(self, loaded: Loaded) -> None:
        for value in self.sources:
            if value not in self.values:
                assert value.kept is not None
                self.values[value] = value.kept.load_storage(loaded)

    def run(self, wanted: Collection[Value], loaded: Loaded) -> None:
        values, uses = self.values, self.uses
        for stream in {node.settings.stream for node in self.nodes if node.settings.stream is not None}:
            if (current := settings.wait_for(stream)) is not None:
                kept = (constant.data for constant in self.constants if isinstance(constant.data, Tensor))
                for tensor in (*values.values(), *kept):
                    if tensor.device == current.device and kind_of(tensor).cuda:
                        record_stream(tensor, current)
        disarm_all(self.borrowed.values())
        try:
            with versioning(False), marking_replays():
                for node in self.in_order():
                    bases = {}
                    for operand in node.operands:
                        if type(operand) is Ref:
                            value = operand.value
                            bases[value] = values[value]
                            uses[value] -= 1
                            if not uses[value] and value not in wanted:
                                del values[value]
                    for value in _overwritten(node) if node.written else ():
                        if value in values or value in self.sources:  # someone still needs the old contents
                            bases[value] = copy_storage(bases[value])
                    _run_node(node, self.nodes[node], bases, values, loaded)
        finally:
            rearm_all(self.borrowed.values())


def _overwritten(node: Node) -> set[Value]:
    return {operand.value for i in node.written if type(operand := node.operands[i]) is Ref}


def _run_node(
    node: Node, needed: list[Value], bases: dict[Value, Tensor], values: dict[Value, Tensor], loaded: Loaded
) -> None:
    tensors = [_load_operand(node, i, bases, loaded) for i in range(len(node.operands))]
    args, kwargs = node.arguments.fill(tensors)
    call = node.call if node.draw is None else node.draw.repeat
    if differences := node.settings.differences():
        call = settings.restored(differences)(call)
    output = call(*args, **kwargs)
    if node.checksum is not None and not node.checksum.matches(tensors[0], output):
        raise_overwritten(f"the {describe(tensors[0])} that is used at {node.site}")
    results = results_of(output)
    for value in needed:
        index = value.index
        values[value] = tensors[~index] if index < 0 else _as_recorded(results[index], value, node)


def _load_operand(node: Node, position: int, bases: dict[Value, Tensor], loaded: Loaded) -> Tensor:
    operand = node.operands[position]
    if isinstance(operand, Ref):
        tensor = operand.layout.view(bases[operand.value])
        if operand.crc is not None:
            verify(operand, tensor, node.site)
        return tensor
    if isinstance(operand, Layout):
        return torch.empty_strided(operand.shape, operand.stride, dtype=operand.dtype, device="meta")
    tensor = operand.load(loaded)
    if operand.crc is not None and crc(tensor) != operand.crc:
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
    if crc(tensor) == ref.crc:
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
