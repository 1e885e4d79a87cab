"""The dispatch mode that writes the tape.

It sits below autograd, below every torch.func level and below the user's own modes, so it sees
plain tensors and final ops. Whatever it cannot safely replay it runs once and forgets: to later
ops, that result is an input like any other, and is kept if the backward pass depends on it.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._engine import rng, settings, writes
from ftcheck._engine.binding import bind_results
from ftcheck._engine.kept import Kept
from ftcheck._engine.layout import checksum, copy_view, layout_of, same_bits
from ftcheck._engine.nest import Nest
from ftcheck._engine.opclass import OpClass, classify, targets_of
from ftcheck._engine.regions import Region
from ftcheck._engine.sites import COMPILED, UNKNOWN, Site, user_site
from ftcheck._engine.storages import Slot, lower_guard, raise_guard
from ftcheck._engine.tape import Node, Operand, Ref, results_of, split, tick
from ftcheck._torch import dispatch, ops
from ftcheck._torch.compiler import never_compile
from ftcheck._torch.dispatch import alias
from ftcheck._torch.ops import Op, aten
from ftcheck._torch.tensors import ARMED_IN_A_LOOP, Kind, counter_of, has_own_dispatch, kind_of

_SMALL_BYTES = 2**16
_CPU = torch.device("cpu")
_DETACH, _LIFT_FRESH = aten.detach.default, aten.lift_fresh.default


class Recorder(dispatch.Mode):
    def __init__(self, nest: Nest) -> None:
        super().__init__()
        self.nest = nest

    @never_compile
    def __torch_dispatch__(
        self, op: Op, types: tuple[type, ...], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and isinstance(op, Op) and has_own_dispatch(types) and not dispatch.is_tracing():
            return NotImplemented  # the subclass goes first, and its ops on plain tensors come back here
        op_class, kwargs, nest = classify(op), kwargs or {}, self.nest
        with dispatch.no_torch_function():
            if op_class.plain_view:
                return op_class.call(*args, **kwargs)
            if op_class.view:
                return self._run_view(op, op_class, args, kwargs)
            dispatch.restore_math_bits()
            if op_class.elementwise and type(args[0]) is Tensor and args[0].is_meta:
                return op(*args, **kwargs)  # forward mode finds the shapes of zero tangents this way
            if nest.sole_pack_hook is not None:
                nest.check_hooks()
            region = nest.current()
            if op_class.replayable and region is not None:
                return self._record(op, op_class, args, kwargs, region)
            return self._run_once(op, op_class, args, kwargs)

    def _run_view(self, op: Op, op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op_class.written and kind_of(args[0]).dense:
            writes.before_reshape(self.nest, args[0])
        output = op_class.call(*args, **kwargs)
        if op is _LIFT_FRESH:  # from torch.tensor or from_numpy: the memory may be shared with an array
            if slot := self._slot_for(output):
                slot.exposed = slot.value is None
        elif not op_class.written and (region := self.nest.current()) is not None:
            # The result of `_unsafe_view`, or of the `detach` behind `.data`, has a counter of its own.
            self._watch_counters(args[0], () if op is _DETACH else results_of(output), region)
        return output

    def _slot_for(self, tensor: Tensor) -> Slot | None:
        kind = kind_of(tensor)
        if not (kind.dense and kind.versioned):
            return None
        storage = tensor.untyped_storage()
        return self.nest.storages.peek(storage) or self.nest.storages.add(storage)

    def _watch_counters(self, base: Tensor, views: Sequence[Tensor | None], region: Region) -> None:
        """If the memory of `base` is or may come to be kept, writes through any of these must be noticed."""
        if (slot := self._slot_for(base)) is None:
            return
        if slot.value is None:
            slot.counters += tuple(counter_of(each) for each in (base, *views) if each is not None)
        elif region.selective and self.nest.storages.find(base, base.untyped_storage()) is slot:
            value = slot.value
            was_kept = value.kept is not None
            self.nest.judge(value, base, region, value.node.site if value.node else UNKNOWN)
            if value.kept is not None:
                for each in (*views, base) if was_kept else views:
                    if each is not None:
                        value.kept.watch(alias(each))

    def _run_once(self, op: Op, op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an op that stays off the tape, and keep the tape true to what it may have written."""
        leaves: list[Any] = optree.tree_leaves((args, kwargs))  # type: ignore[arg-type]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and kind_of(leaf).dense]
        slots = [self.nest.storages.find(tensor, tensor.untyped_storage()) for tensor in tensors]
        targets = [target for target in targets_of(op_class, args, kwargs) if kind_of(target).dense]
        lower_guard(slots)
        suspects = tensors
        try:
            for target in targets:
                writes.before_write(self.nest, target, op_class.stays_in_view)
            if not op_class.trusted:
                with ExitStack() as stack:
                    stack.enter_context(writes.possibly_written(tensors))
                    if isinstance(op, Op) and tensors:
                        stack.enter_context(dispatch.callers_autocast(op.name(), tensors[0].device.type))
                    return self._note_opaque(op(*args, **kwargs), tensors)
            output = self._note_opaque(op(*args, **kwargs), tensors)
            if all(result is None or kind_of(result).dense for result in results_of(output)):
                suspects = targets  # otherwise a sparse or nested result may share an operand's memory
            return output
        finally:
            self._lose_track(suspects, targets)
            raise_guard(slots, tensors)

    def _note_opaque(self, output: Any, operands: Sequence[Tensor]) -> Any:
        """No tripwire guards what such an op made, so a read copies it if it is small."""
        given = [operand.untyped_storage() for operand in operands]
        for result in results_of(output):
            if result is not None and (slot := self._slot_for(result)) and not any(slot() is s for s in given):
                slot.exposed |= slot.value is None and result.is_cpu and result.nbytes <= _SMALL_BYTES
                for watch in self.nest.watches.values():
                    watch.after_opaque_op(result.untyped_storage())
        return output

    def _lose_track(self, suspects: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for target in targets:
            if (slot := self._slot_for(target)) and slot.value is None and not writes.is_small_write(target):
                slot.rewritten = True
        for tensor in suspects:
            slot = self.nest.storages.peek(tensor.untyped_storage())
            if slot is not None and slot.value is not None:
                self.nest.storages.abandon(slot)

    def _record(
        self, op: Op, op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any], region: Region
    ) -> Any:
        nest, site = self.nest, user_site(skip=3)
        arguments, tensors = split(args, kwargs)
        kinds, storages, slots, device = [], [], [], _CPU
        for tensor in tensors:
            kinds.append(kind := kind_of(tensor))
            if not kind.dense:
                return self._run_once(op, op_class, args, kwargs)
            storages.append(storage := tensor.untyped_storage())
            slots.append(nest.storages.find(tensor, storage))
            if not kind.cpu:  # scalars may stay on the CPU beside tensors that are not
                device = tensor.device
        device = kwargs.get("device") or device
        targets: Sequence[Tensor] = ()
        written: tuple[int, ...] = ()
        if op_class.written:
            targets = targets_of(op_class, args, kwargs)
            written = tuple([i for i, tensor in enumerate(tensors) if any(tensor is each for each in targets)])
        random = op_class.random and rng.draws(op, args, kwargs)
        if (
            site is COMPILED  # it reuses its buffers, through kernels that the dispatcher never sees
            or torch.is_inference_mode_enabled()
            or (random and dispatch.is_tracing())
            or (region.verify and ops.is_uninitialized(op))
            # Writes to memory from outside are not replayed, because no tripwire guards it.
            or not (op_class.allocates or any((slot := slots[i]) and slot.value for i in written))
        ):
            return self._run_once(op, op_class, args, kwargs)

        for watch in nest.watches.values():
            watch.before_op(op, arguments, tensors)
        if not op_class.only_reads:
            lower_guard(slots)
        lost = targets
        try:
            operands: list[Operand] = []
            for i, tensor in enumerate(tensors):
                if i == 0 and op_class.reads_only_shape:
                    operands.append(layout_of(tensor, kinds[i]))
                else:
                    operands.append(self._operand(tensor, kinds[i], slots[i], region, site, i in written))
            for target in targets:
                writes.before_write(nest, target, op_class.stays_in_view)
            if random:
                output, draw = rng.run(op, args, kwargs, device)
            else:
                output, draw = _run_lowering_guard_if_refused(op_class, args, kwargs, slots), None
            if draw is not None or not random:
                now = settings.capture(device, op_class.scope)
                node = Node(op, op_class.call, arguments, operands, written, (), tick(), now, draw, site)
                if ("device" in kwargs or op_class.reads_only_shape) and isinstance(output, Tensor):
                    # A factory's "cuda" means the current device, and a bare layout has no device at all.
                    node.arguments = arguments._replace(kwargs={**arguments.kwargs, "device": output.device})
                if bind_results(nest.storages, node, tensors, storages, slots, results_of(output)):
                    lost = [tensors[i] for i in written if type(operands[i]) is not Ref] if written else ()
                    for watch in nest.watches.values():
                        watch.after_op(node)
                elif not all(result is None or kind_of(result).dense for result in results_of(output)):
                    self._lose_track(tensors, ())
            return output
        finally:
            if lost:
                self._lose_track(lost, lost)
            raise_guard(slots, tensors)

    def _operand(
        self, tensor: Tensor, kind: Kind, slot: Slot | None, region: Region, site: Site, written: bool
    ) -> Operand:
        crc = checksum(tensor) if region.verify and not written else None
        if slot is not None and slot.value is not None:
            if (
                region.selective
                and slot.value.judge is not region
                and not (written and writes.is_small_write(tensor))
            ):
                self.nest.judge(slot.value, tensor, region, site)
            return Ref(slot.value, layout_of(tensor, kind), crc)
        # Memory that numpy or DLPack can reach is not resizable. Large tensors are spared the copy, as
        # mapped weights and data sets look the same.
        shared = kind.cpu and tensor.nbytes <= _SMALL_BYTES and not tensor.untyped_storage().resizable()
        if shared or (slot is not None and slot.exposed) or not kind.versioned:
            kept = _snapshot(tensor, slot, site)
        else:
            held = alias(tensor)
            kept = Kept(held, site, watch=held)
            kept.shield(tensor.untyped_storage())
            if slot is not None and slot.rewritten:
                self.nest.rewritten.append(weakref.ref(kept))
        kept.checksum = crc
        self.nest.inventory.append(weakref.ref(kept))
        return kept


def _run_lowering_guard_if_refused(
    op_class: OpClass, args: Any, kwargs: Any, slots: Sequence[Slot | None]
) -> Any:
    """Few kernels ask to write what they only read. torch refuses one that asks in a parallel loop."""
    try:
        return op_class.call(*args, **kwargs)
    except RuntimeError as error:
        if not (op_class.only_reads and ARMED_IN_A_LOOP in str(error)):
            raise
    lower_guard(slots)
    return op_class.call(*args, **kwargs)


def _snapshot(tensor: Tensor, slot: Slot | None, site: Site) -> Kept:
    """A copy of memory that may change unseen. Reads share one copy for as long as it does not."""
    last = slot and slot.snapshot and slot.snapshot()
    alike = last and (last.tensor.shape, last.tensor.dtype) == (tensor.shape, tensor.dtype)
    if last and alike and tensor.is_cpu and same_bits(last.tensor, tensor):
        return last
    copy = copy_view(tensor)
    kept = Kept(copy, site, watch=copy)
    if slot is not None:
        slot.snapshot = weakref.ref(kept)
    return kept
