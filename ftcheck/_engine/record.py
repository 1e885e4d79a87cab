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

from ftcheck._engine import rng, settings, storages, writes
from ftcheck._engine.kept import Kept
from ftcheck._engine.layout import checksum, copy_view, layout_of, same_bits
from ftcheck._engine.nest import Nest
from ftcheck._engine.opclass import OpClass, amplifies_rounding, classify, targets_of
from ftcheck._engine.regions import Region
from ftcheck._engine.sites import COMPILED, Site, user_site
from ftcheck._engine.storages import Slot, lower_guard, raise_guard
from ftcheck._engine.tape import Node, Operand, Ref, Value, results_of, split, tick
from ftcheck._torch import dispatch, ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.compiler import never_compile
from ftcheck._torch.ops import Op, aten
from ftcheck._torch.tensors import Kind, alias, counter_of, has_own_dispatch, kind_of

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
        dispatch.restore_math_bits()
        op_class, kwargs = classify(op), kwargs or {}
        with dispatch.no_torch_function():
            if op_class.view:
                return self._run_view(op, op_class, args, kwargs)
            self.nest.check_hooks()
            region = self.nest.current()
            if op_class.replayable and region is not None:
                return self._record(op, op_class, args, kwargs, region)
            return self._run_once(op, op_class, args, kwargs)

    def _run_view(self, op: Op, op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op_class.written and kind_of(args[0]).dense:
            writes.before_reshape(self.nest, args[0])
        output = op(*args, **kwargs)
        if op is _LIFT_FRESH:  # from torch.tensor or from_numpy: the memory may be shared with an array
            if slot := self._slot_for(output):
                slot.exposed = slot.value is None
        elif op is _DETACH:  # `.data` looks like this, and its result gets a version counter of its own
            self._watch_counters(args[0], [args[0]])
        elif op_class.hides_a_view:
            self._watch_counters(args[0], [args[0], *results_of(output)])
        return output

    def _slot_for(self, tensor: Tensor) -> Slot | None:
        kind = kind_of(tensor)
        if not (kind.dense and kind.versioned):
            return None
        storage = tensor.untyped_storage()
        return self.nest.storages.peek(storage) or self.nest.storages.add(storage)

    def _watch_counters(self, base: Tensor, aliases: Sequence[Tensor | None]) -> None:
        region = self.nest.current()
        if region is not None and (slot := self._slot_for(base)) and (slot.value is None or region.selective):
            slot.counters += tuple(counter_of(each) for each in aliases if each is not None)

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
            if (
                result is not None
                and (slot := self._slot_for(result))
                and not any(slot() is s for s in given)
            ):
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
        arguments, tensors = split(args, kwargs)
        kinds = [kind_of(tensor) for tensor in tensors]
        site = user_site()
        # Compiled code reuses its buffers through kernels that the dispatcher never sees.
        if site is COMPILED or not all(kind.dense for kind in kinds) or torch.is_inference_mode_enabled():
            return self._run_once(op, op_class, args, kwargs)
        slots = [self.nest.storages.find(tensor, tensor.untyped_storage()) for tensor in tensors]
        targets = targets_of(op_class, args, kwargs) if op_class.written else []
        written = tuple([i for i, t in enumerate(tensors) if any(t is w for w in targets)]) if targets else ()
        random = op_class.random and rng.draws(op, args, kwargs)
        # Writes to memory from outside are not replayed, because no tripwire guards it.
        useful = op_class.allocates or any((slot := slots[i]) and slot.value for i in written)
        unrepeatable = (random and dispatch.is_tracing()) or (region.verify and ops.is_uninitialized(op))
        if not useful or unrepeatable:
            return self._run_once(op, op_class, args, kwargs)

        device = kwargs.get("device") or (_widest_device(tensors, kinds) if tensors else _CPU)
        for watch in self.nest.watches.values():
            watch.before_op(op, arguments, tensors)
        lower_guard(slots)
        lost = targets
        try:
            operands = [
                layout_of(tensor, kinds[i])
                if i == 0 and op_class.reads_only_shape
                else self._operand(tensor, kinds[i], slots[i], region, site, i in written)
                for i, tensor in enumerate(tensors)
            ]
            for target in targets:
                writes.before_write(self.nest, target, op_class.stays_in_view)
            output, draw = rng.run(op, args, kwargs, device) if random else (op(*args, **kwargs), None)
            if draw is not None or not random:
                now = settings.capture(device, op_class.elementwise)
                node = Node(op, arguments, operands, written, [], tick(), now, draw, site)
                if self._bind_results(node, tensors, slots, results_of(output)):
                    lost = [tensors[i] for i in written if type(operands[i]) is not Ref]
                    for watch in self.nest.watches.values():
                        watch.after_op(node)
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
            if region.selective and not (written and writes.is_small_write(tensor)):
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
                self.nest.rewritten.add(kept)
        kept.checksum = crc
        self.nest.inventory.append(weakref.ref(kept))
        return kept

    def _bind_results(
        self, node: Node, tensors: list[Tensor], slots: list[Slot | None], results: list[Tensor | None]
    ) -> bool:
        """Give each storage that the op made or wrote its new value. False if replay would not be safe."""
        known = [tensor.untyped_storage() for tensor in tensors]
        fresh: list[tuple[int, Tensor, Kind, torch.UntypedStorage]] = []
        for index, result in enumerate(results):
            if result is None:
                continue
            kind = kind_of(result)
            if not kind.dense:
                self._lose_track(tensors, ())
                return False
            storage = result.untyped_storage()
            if not any(storage is other for other in known):
                if any(storage is other for _, _, _, other in fresh):
                    return False
                fresh.append((index, result, kind, storage))
        made = [(result, kind) for _, result, kind, _ in fresh]
        made += [(tensors[i], kind_of(tensors[i])) for i in node.written]
        if not all(storages.has_tripwire(kind) for _, kind in made) and _needs_a_tripwire(
            node, tensors, made
        ):
            return False
        node.results = [layout_of(tensor, kind) for tensor, kind in made]
        rewrites = list(zip(node.written, node.results[len(fresh) :], strict=True))
        if any(type(ref := node.operands[i]) is Ref and ref.layout != after for i, after in rewrites):
            return False  # `out=` resized it

        if fresh and (type(node.operands[0]) is not Ref if node.operands else True):
            _pin_down_device(node, fresh[0][1])
        for (index, result, kind, storage), layout in zip(fresh, node.results, strict=False):
            self.nest.storages.track(result, storage, kind, Value(node, index, layout, storage.nbytes()))
        for i, layout in rewrites:
            if (slot := slots[i]) is not None and slot.value is not None:
                slot.value = Value(node, ~i, layout, slot.value.nbytes, address=slot.address)
                slot.writes += 1
        return True


def _widest_device(tensors: Sequence[Tensor], kinds: Sequence[Kind]) -> torch.device:
    """Where an op runs. Scalars may stay on the CPU beside tensors that are not."""
    return next((tensor.device for tensor, kind in zip(tensors, kinds, strict=True) if not kind.cpu), _CPU)


def _pin_down_device(node: Node, result: Tensor) -> None:
    """A factory's "cuda" means the current device, and a bare layout has no device at all."""
    if "device" in node.arguments.kwargs or classify(node.op).reads_only_shape:
        node.arguments.kwargs["device"] = result.device


def _needs_a_tripwire(node: Node, tensors: Sequence[Tensor], made: Sequence[tuple[Tensor, Kind]]) -> bool:
    """Off the CPU: whether a raw kernel is likely to fill these results, or a replay to upset them."""
    in_custom_function = not forward_grad_enabled()
    results = [tensor for tensor, _ in made]
    return (
        in_custom_function or ops.is_uninitialized(node.op) or amplifies_rounding(node.op, tensors, results)
    )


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
