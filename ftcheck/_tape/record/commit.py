"""Step three: give each storage that a call made or wrote its new value."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from ftcheck._tape import storages
from ftcheck._tape.memory.layout import layout_of
from ftcheck._tape.ops.opclass import amplifies_rounding
from ftcheck._tape.record.decide import Call
from ftcheck._tape.tape import Node, Ref, Value
from ftcheck._torch import ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.tensors import Kind, kind_of


def commit(call: Call, node: Node, results: list[Tensor | None], table: storages.Storages) -> bool:
    """Returns False, and leaves `node` off the tape, if what the op did shows that a replay is not safe."""
    fresh: dict[UntypedStorage, tuple[Tensor, Kind, Value]] = {}
    layouts, have_tripwires = [], True
    for index, result in enumerate(results):
        if result is None:
            continue
        if not (kind := kind_of(result)).dense:
            table.lose(call.tensors)  # a sparse or nested result may share an operand's memory
            return False
        if (storage := result.untyped_storage()) in fresh:
            return False
        if storage not in call.storages:
            layouts.append(layout := layout_of(result, kind))
            fresh[storage] = result, kind, Value(node, index, layout, storage.nbytes())
            have_tripwires &= storages.has_tripwire(kind)
    for i in node.written:
        layouts.append(layout := layout_of(call.tensors[i], kind := kind_of(call.tensors[i])))
        have_tripwires &= storages.has_tripwire(kind)
        if type(before := node.operands[i]) is Ref and before.layout != layout:
            return False  # `out=` resized it
    if not have_tripwires and _needs_a_tripwire(node, call.tensors, results):
        return False

    node.results = tuple(layouts)
    for storage, (result, kind, value) in fresh.items():
        table.track(result, storage, kind, value)
    for at, i in enumerate(node.written, len(fresh)):
        if (slot := call.slots[i]) is not None:
            table.overwrite(slot, node, i, layouts[at])
    return True


def _needs_a_tripwire(node: Node, operands: Sequence[Tensor], results: Sequence[Tensor | None]) -> bool:
    """Off the CPU: whether a raw kernel is likely to fill these results, or a replay to upset them."""
    in_custom_function = not forward_grad_enabled()
    tensors = [result for result in results if result is not None]
    return in_custom_function or ops.is_uninitialized(node.op) or amplifies_rounding(node.op, operands, tensors)
