"""After a replayable op has run, give each storage that it made or wrote its new value."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from ftcheck._engine import storages
from ftcheck._engine.layout import layout_of
from ftcheck._engine.opclass import amplifies_rounding
from ftcheck._engine.storages import Slot, Storages
from ftcheck._engine.tape import Node, Ref, Value
from ftcheck._torch import ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.tensors import Kind, kind_of


def bind_results(
    table: Storages,
    node: Node,
    operands: list[Tensor],
    operand_storages: list[UntypedStorage],
    slots: list[Slot | None],
    results: list[Tensor | None],
) -> bool:
    """Returns False, and binds nothing, if what the op did shows that a replay would not be safe."""
    fresh: dict[UntypedStorage, tuple[Tensor, Kind, Value]] = {}
    layouts, guarded = [], True
    for index, result in enumerate(results):
        if result is None:
            continue
        if not (kind := kind_of(result)).dense or (storage := result.untyped_storage()) in fresh:
            return False
        if storage not in operand_storages:
            layouts.append(layout := layout_of(result, kind))
            fresh[storage] = result, kind, Value(node, index, layout, storage.nbytes())
            guarded &= storages.has_tripwire(kind)
    for i in node.written:
        layouts.append(layout := layout_of(operands[i], kind := kind_of(operands[i])))
        guarded &= storages.has_tripwire(kind)
        if type(before := node.operands[i]) is Ref and before.layout != layout:
            return False  # `out=` resized it
    if not guarded and _needs_a_tripwire(node, operands, results):
        return False

    node.results = tuple(layouts)
    for storage, (result, kind, value) in fresh.items():
        table.track(result, storage, kind, value)
    if node.written:
        for i, layout in zip(node.written, node.results[len(fresh) :], strict=True):
            if (slot := slots[i]) is not None and slot.value is not None:
                slot.value = Value(node, ~i, layout, slot.value.nbytes, address=slot.address)
                slot.writes += 1
    return True


def _needs_a_tripwire(node: Node, operands: Sequence[Tensor], results: Sequence[Tensor | None]) -> bool:
    """Off the CPU: whether a raw kernel is likely to fill these results, or a replay to upset them."""
    in_custom_function = not forward_grad_enabled()
    tensors = [result for result in results if result is not None]
    return in_custom_function or ops.is_uninitialized(node.op) or amplifies_rounding(node.op, operands, tensors)
