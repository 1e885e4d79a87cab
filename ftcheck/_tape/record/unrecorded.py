"""The ops that stay off the tape: views, and whatever cannot be replayed. The tape must stay true to them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ftcheck._tape.memory import writes
from ftcheck._tape.ops.opclass import OpClass, targets_of
from ftcheck._tape.ops.settings import current_stream
from ftcheck._tape.regions import Region
from ftcheck._tape.stack import RegionStack
from ftcheck._tape.storages import Input, disarm_all, has_tripwire, rearm_all
from ftcheck._tape.tape import results_of
from ftcheck._torch.compilers.tracing import node_of_torchs_loop
from ftcheck._torch.dispatch import alias, callers_autocast
from ftcheck._torch.ops import Op, aten
from ftcheck._torch.tensors import counter_of, dense_tensors, disarm, kind_of, record_stream
from ftcheck._util.sites import UNKNOWN
from ftcheck.errors import RematError


def run_view(op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any], stack: RegionStack) -> Any:
    """Run a view that bumps a version counter, or that has one of its own."""
    if op_class.written and kind_of(args[0]).dense:
        writes.before_reshape(args[0], stack.all_kept)
    output = op_class.call(*args, **kwargs)
    if op_class.op is aten.lift_fresh.default:  # from torch.tensor or from_numpy: it may share with an array
        if known := stack.storages.input_for(output):
            known.exposed = True
    elif not op_class.written and (region := stack.current()) is not None:
        # The result of `_unsafe_view`, or of the `detach` behind `.data`, has a counter of its own.
        views = () if op_class.op is aten.detach.default else results_of(output)
        _add_counters(args[0], [view for view in views if view is not None], stack, region)
    return output


def _add_counters(base: Tensor, views: list[Tensor], stack: RegionStack, region: Region) -> None:
    """If the memory of `base` is or may come to be kept, writes through any of these must be noticed."""
    if not ((kind := kind_of(base)).dense and kind.versioned):
        return
    if (slot := stack.storages.find(base, base.untyped_storage())) is None:
        if known := stack.storages.input_for(base):
            known.counters += tuple(map(counter_of, (base, *views)))
    elif region.selective and (value := slot.value) is not None:
        was_kept = value.kept is not None
        stack.apply_policy(value, base, region, value.node.site if value.node else UNKNOWN)
        if value.kept is not None:
            for view in (*views, base) if was_kept else views:
                value.kept.add_counter(alias(view))


def _refuse_a_graph(_: object) -> None:
    """That node saves nothing through hooks, so no unpack hook could notice."""
    if torch.is_grad_enabled():
        raise RematError("torch.while_loop has a wrong second derivative. Use ftcheck.while_loop.")


def run_once(op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any], stack: RegionStack) -> Any:
    """Run an op that is never replayed. To later ops, what it made or may have written is an input."""
    op, table, tensors = op_class.op, stack.storages, dense_tensors((args, kwargs))
    slots = [table.find(tensor, tensor.untyped_storage()) for tensor in tensors]
    targets = dense_tensors(targets_of(op_class, args, kwargs))
    if op is aten.record_stream.default and tensors:  # its schema has a write, and it makes none
        return record_stream(tensors[0], args[1])
    if not isinstance(op, Op) and (node := node_of_torchs_loop()) is not None:
        node.register_prehook(_refuse_a_graph)
    disarm_all(slots)
    for tensor in tensors:
        if kind_of(tensor).cuda and (stream := current_stream(tensor.device)) is not None:
            table.read_on(stream, [tensor])
            if type(known := table.peek(storage := tensor.untyped_storage())) is Input and known.armed:
                disarm(storage)  # a collective records a stream of its own
    suspects = tensors
    try:
        for target in targets:
            writes.before_write(target, op_class.stays_in_view, stack.all_kept)
        with ExitStack() as exits:
            if not op_class.trusted:
                region = stack.current()
                exits.enter_context(writes.possibly_written(tensors, may_wait=bool(region and region.verify)))
                for tensor, slot in zip(tensors, slots, strict=True):
                    if slot is not None and slot.value is not None and not tensor.is_cpu:
                        slot.value.drop()
                if isinstance(op, Op) and tensors:
                    exits.enter_context(callers_autocast(op.name(), tensors[0].device.type))
            output = op(*args, **kwargs)
            results = [result for result in results_of(output) if result is not None]
            _note_results(results, tensors, stack)
        if op_class.trusted and all(kind_of(result).dense for result in results):
            suspects = targets  # otherwise a sparse or nested result may share an operand's memory
        return output
    finally:
        table.mark_rewritten(targets)
        table.lose(suspects)
        rearm_all(slots, tensors)


def _note_results(results: list[Tensor], operands: list[Tensor], stack: RegionStack) -> None:
    """They have no tripwire, so a read copies the small ones."""
    given = [operand.untyped_storage() for operand in operands]
    for result in results:
        if (known := stack.storages.input_for(result)) and result.untyped_storage() not in given:
            known.exposed |= has_tripwire(kind_of(result)) and result.nbytes <= writes.SMALL_BYTES
            for budget in stack.budgets.values():
                budget.after_unrecorded_op(result.untyped_storage())
