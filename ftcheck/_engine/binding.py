"""After a replayable op has run, give each storage that it made or wrote its new value."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from ftcheck._engine import storages
from ftcheck._engine.layout import layout_of
from ftcheck._engine.opclass import amplifies_rounding, classify
from ftcheck._engine.storages import Slot, Storages
from ftcheck._engine.tape import Node, Ref, Value
from ftcheck._torch import ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.tensors import Kind, kind_of


def bind_results(
    table: Storages,
    node: Node,
    operands: list[Tensor],
    slots: list[Slot | None],
    results: list[Tensor | None],
) -> bool:
    """Returns False, and binds nothing, if what the op did shows that a replay would not be safe."""
    given = [id(operand.untyped_storage()) for operand in operands]
    fresh: dict[int, tuple[int, Tensor, Kind, UntypedStorage]] = {}
    layouts, guarded = [], True
    for index, result in enumerate(results):
        if result is None:
            continue
        if not (kind := kind_of(result)).dense or id(storage := result.untyped_storage()) in fresh:
            return False
        if id(storage) not in given:
            fresh[id(storage)] = index, result, kind, storage
            layouts.append(layout_of(result, kind))
            guarded = guarded and storages.has_tripwire(kind)
    for i in node.written:
        layouts.append(layout_of(operands[i], kind := kind_of(operands[i])))
        guarded = guarded and storages.has_tripwire(kind)
        if type(before := node.operands[i]) is Ref and before.layout != layouts[-1]:
            return False  # `out=` resized it
    if not guarded and _needs_a_tripwire(node, operands, results):
        return False

    node.results = tuple(layouts)
    for (index, result, kind, storage), layout in zip(fresh.values(), layouts, strict=False):
        table.track(result, storage, kind, Value(node, index, layout, storage.nbytes()))
        # A factory's "cuda" means the current device, and a bare layout has no device at all.
        if "device" in node.arguments.kwargs or classify(node.op).reads_only_shape:
            node.arguments = node.arguments._replace(kwargs={**node.arguments.kwargs, "device": result.device})
    for k, i in enumerate(node.written, len(fresh)):
        if (slot := slots[i]) is not None and slot.value is not None:
            slot.value = Value(node, ~i, layouts[k], slot.value.nbytes, address=slot.address)
            slot.writes += 1
    return True


def _needs_a_tripwire(node: Node, operands: Sequence[Tensor], results: Sequence[Tensor | None]) -> bool:
    """Off the CPU: whether a raw kernel is likely to fill these results, or a replay to upset them."""
    in_custom_function = not forward_grad_enabled()
    tensors = [result for result in results if result is not None]
    return in_custom_function or ops.is_uninitialized(node.op) or amplifies_rounding(node.op, operands, tensors)
