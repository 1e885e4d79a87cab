"""Step three: give each storage that a call made or wrote its new value."""

import torch
from torch import Tensor, UntypedStorage

from ftcheck._tape import storages
from ftcheck._tape.memory.layout import layout_of
from ftcheck._tape.ops.opclass import has_dynamic_shape, picks_indices
from ftcheck._tape.record.decide import PendingNode
from ftcheck._tape.tape import Node, Ref, Value
from ftcheck._torch import ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.tensors import TensorKind, kind_of


def commit(call: PendingNode, node: Node, results: list[Tensor | None], table: storages.Storages) -> bool:
    """Returns False, and leaves `node` off the tape, if what the op did shows that a replay is not safe."""
    fresh: dict[UntypedStorage, tuple[Tensor, TensorKind, Value]] = {}
    layouts, have_tripwires, keeps_indices = [], True, False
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
    if not have_tripwires and (not forward_grad_enabled() or ops.is_uninitialized(node.op)):
        return False  # in a custom Function or not, a raw kernel is likely to fill these
    if not (have_tripwires and call.is_on_the_cpu):  # a replay may differ in the last bit
        keeps_indices = picks_indices(node.op, call.tensors, layouts)
        if has_dynamic_shape(node.op, call.tensors) or (keeps_indices and node.written):
            return False

    node.results = tuple(layouts)
    for storage, (result, kind, value) in fresh.items():
        if not (keeps_indices and result.dtype is torch.int64):
            table.track(result, storage, kind, value)
        elif have_tripwires and (known := table.input_for(result)):
            known.exposed = True  # so that a read copies them, and a raw kernel may go on to change them
    for at, i in enumerate(node.written, len(fresh)):
        if (slot := call.slots[i]) is not None:
            table.overwrite(slot, node, i, layouts[at])
    return True
