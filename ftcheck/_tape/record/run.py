"""Step two: note what a call reads, rescue what it will overwrite, and run it."""

import weakref
from typing import Any

from torch import Tensor

from ftcheck._tape import storages
from ftcheck._tape.memory import writes
from ftcheck._tape.memory.checksums import Checksum, needs_a_checksum
from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.memory.layout import copy_view, crc, layout_of, same_bits
from ftcheck._tape.ops import rng, settings
from ftcheck._tape.record.decide import PendingNode
from ftcheck._tape.regions import Region
from ftcheck._tape.stack import RegionStack
from ftcheck._tape.storages import Input, disarm_all
from ftcheck._tape.tape import Node, Operand, Ref, tick
from ftcheck._torch.dispatch import alias, is_tracing
from ftcheck._torch.messages import ARMED_IN_A_LOOP
from ftcheck._torch.tensors import arm, is_armed, kind_of
from ftcheck._util.sites import Site

_COPIED = 2**12  # bytes, up to which a copy is about as small as a checksum


def run(call: PendingNode, stack: RegionStack, region: Region) -> tuple[Any, Node | None]:
    """The op's output, and its node, or None if its random numbers cannot be drawn again."""
    op_class, arguments, draw = call.op_class, call.arguments, None
    if not op_class.only_reads:
        disarm_all(call.slots)
    operands = [_operand(call, i, stack, region) for i in range(len(call.tensors))]
    for i in call.written:
        writes.before_write(call.tensors[i], op_class.stays_in_view, stack.all_kept)
    if call.draws:
        output, draw = rng.run(op_class.op, call.args, call.kwargs, call.device)
        if draw is None:
            return output, None
    else:
        output = _call_kernel(call)
    if ("device" in call.kwargs or op_class.reads_only_shape) and isinstance(output, Tensor):
        # A factory's "cuda" means the current device, and a bare layout has no device at all.
        arguments = arguments._replace(kwargs={**arguments.kwargs, "device": output.device})
    now = settings.capture(call.device, op_class.scope)
    if now.stream is not None:
        stack.storages.read_on(now.stream, call.tensors)
    node = Node(op_class.op, op_class.call, arguments, operands, call.written, (), tick(), now, draw, call.site)
    if (
        op_class.looks_up
        and type(table := operands[0]) is Kept
        and table.is_protected
        and _is_at_risk(call, 0, stack, region)
    ):
        node.checksum = Checksum(call.tensors[0], output)
    return output, node


def _call_kernel(call: PendingNode) -> Any:
    """Few kernels ask to write what they only read. torch refuses one that asks in a parallel loop."""
    try:
        return call.op_class.call(*call.args, **call.kwargs)
    except RuntimeError as error:
        if not (call.op_class.only_reads and ARMED_IN_A_LOOP in str(error)):
            raise
    disarm_all(call.slots)
    return call.op_class.call(*call.args, **call.kwargs)


def _operand(call: PendingNode, i: int, stack: RegionStack, region: Region) -> Operand:
    """How a replay will get the call's tensor `i`: as a bare layout, from the tape, or kept."""
    tensor, kind, slot, written = call.tensors[i], call.kinds[i], call.slots[i], i in call.written
    if i == 0 and call.op_class.reads_only_shape:
        return layout_of(tensor, kind)
    expected = crc(tensor) if region.verify and not written else None
    if slot is not None and slot.value is not None:
        is_undecided = region.selective and slot.value.asked is not region
        if is_undecided and not (written and writes.is_small_write(tensor)):
            stack.apply_policy(slot.value, tensor, region, call.site)
        return Ref(slot.value, layout_of(tensor, kind), expected)
    storage = call.storages[i]
    if is_at_risk := _is_at_risk(call, i, stack, region):
        known = stack.storages.input_for(tensor)
    else:
        known = entry if type(entry := stack.storages.peek(storage)) is Input else None
    # Memory that numpy or DLPack can reach is not resizable. Large tensors are spared the copy, as
    # mapped weights and data sets look the same.
    shared = kind.cpu and tensor.nbytes <= writes.SMALL_BYTES and not storage.resizable()
    # Off the CPU, even one that is saved is copied, since a check could have to wait for the device.
    is_small = is_at_risk and storage.nbytes() <= _COPIED
    is_a_bias = is_small and not (kind.cpu and stack.storages.is_saved(tensor, storage))
    if shared or is_a_bias or (known is not None and known.exposed) or not kind.versioned:
        kept = _snapshot(tensor, known, call.site)
    else:
        kept = Kept(held := alias(tensor), call.site, counter=held)
        kept.protect(storage)
        if is_at_risk and known is not None and not (i == 0 and call.op_class.looks_up):
            if known.checksum is None or known.checksum[0] != layout_of(tensor, kind):
                known.checksum = layout_of(tensor, kind), Checksum(tensor)
            kept.checksum = known.checksum[1]
        if known is not None and known.rewritten:
            stack.rewritten.append(weakref.ref(kept))
    kept.crc = expected
    stack.all_kept.append(weakref.ref(kept))
    return kept


def _is_at_risk(call: PendingNode, i: int, stack: RegionStack, region: Region) -> bool:
    """Whether a write that nobody sees would spoil a replay of the call, and not plain autograd's gradient.

    `verify` has a check of its own, and what a backward region reads is saved or is the engine's.
    """
    if i in call.written or region.verify or region.forward or not call.kinds[i].versioned:
        return False
    tensor = call.tensors[i]
    return needs_a_checksum(tensor, stack.storages.is_saved(tensor, call.storages[i])) and not is_tracing()


def _snapshot(tensor: Tensor, known: Input | None, site: Site) -> Kept:
    """A copy of memory that may change unseen. Reads share one copy for as long as it does not."""
    last = known and known.snapshot and known.snapshot()
    alike = last and (last.tensor.shape, last.tensor.dtype) == (tensor.shape, tensor.dtype)
    if last and alike and tensor.is_cpu and same_bits(last.tensor, tensor):
        return last
    kind = kind_of(tensor)
    if last and known and known.armed == layout_of(tensor, kind) and is_armed(tensor):
        return last  # a comparison would wait for the device
    kept = Kept(copy := copy_view(tensor), site, counter=copy)
    if known is not None:
        known.snapshot = weakref.ref(kept)
        if not kind.cpu and storages.has_tripwire(kind) and arm(tensor):
            known.armed = layout_of(tensor, kind)
    return kept
