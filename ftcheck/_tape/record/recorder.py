"""The dispatch mode that writes the tape.

It sits below autograd, below every torch.func level and below the user's own modes, so it sees
plain tensors and final ops. Whatever it cannot safely replay it runs once and forgets: to later
ops, that result is an input like any other, and is kept if the backward pass depends on it.
"""

from collections.abc import Sequence
from typing import Any

from ftcheck._tape.ops.opclass import classify
from ftcheck._tape.record.commit import commit
from ftcheck._tape.record.decide import PendingNode, decide
from ftcheck._tape.record.run import run
from ftcheck._tape.record.unrecorded import run_once, run_view
from ftcheck._tape.regions import Region
from ftcheck._tape.stack import RegionStack
from ftcheck._tape.storages import rearm_all
from ftcheck._tape.tape import results_of
from ftcheck._torch import dispatch
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.ops import Op
from ftcheck._torch.tensors import has_own_dispatch


class Recorder(dispatch.Mode):
    """Sees every op while a region is open, and puts those that can be replayed on the tape."""

    def __init__(self, stack: RegionStack) -> None:
        super().__init__()
        self.stack = stack

    @never_compile
    def __torch_dispatch__(
        self, op: Op, types: tuple[type, ...], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and isinstance(op, Op) and has_own_dispatch(types) and not dispatch.is_tracing():
            return NotImplemented  # the subclass goes first, and its ops on plain tensors come back here
        op_class, kwargs, stack = classify(op), kwargs or {}, self.stack
        with dispatch.no_torch_function():
            if op_class.plain_view:
                return op_class.call(*args, **kwargs)
            if op_class.view:
                return run_view(op_class, args, kwargs, stack)
            dispatch.restore_math_bits()
            stack.check_hooks()
            region = stack.current()
            if (
                region
                and op_class.replayable
                and (call := decide(op_class, args, kwargs, stack.storages, region.verify))
            ):
                return self._record(call, region)
            return run_once(op_class, args, kwargs, stack)

    def _record(self, call: PendingNode, region: Region) -> Any:
        stack, is_on_tape = self.stack, False
        for budget in stack.budgets.values():
            budget.before_op(call.op_class.op, call.arguments, call.tensors)
        try:
            output, node = run(call, stack, region)
            if node is not None and (is_on_tape := commit(call, node, results_of(output), stack.storages)):
                for budget in stack.budgets.values():
                    budget.after_op(node)
            return output
        finally:
            if call.written:
                stack.storages.mark_rewritten(targets := [call.tensors[i] for i in call.written])
                stack.storages.lose(() if is_on_tape else targets)
            rearm_all(call.slots, call.tensors)
