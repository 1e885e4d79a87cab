"""What the recorder may assume about each op. Replay is opt-in: an unknown op is never run twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from ftcheck._tape.memory.layout import Layout
from ftcheck._tape.ops.settings import Scope
from ftcheck._torch import ops
from ftcheck._torch.ops import Op, aten


@dataclass(frozen=True, slots=True)
class OpClass:
    """The facts about one op, worked out from its schema and tags once."""

    op: Any  # keeps its id taken
    call: Callable[..., Any]
    view: bool = False  # reads and writes no element
    replayable: bool = False
    trusted: bool = False  # writes to nothing but `written`
    written: tuple[ops.Parameter, ...] = ()
    allocates: bool = True  # has a result that is not one of its arguments
    stays_in_view: bool = False  # writes only to the elements that its targets have on entry
    random: bool = False
    only_reads: bool = False  # one of torch's own, and running it changes nothing
    scope: Scope = "any"
    reads_only_shape: bool = False
    looks_up: bool = False  # its result is some of its first argument's elements
    plain_view: bool = False  # a view that the recorder need not even look at


_classes: dict[int, OpClass] = {}
_declared_pure: set[Op] = set()


def classify(op: Any) -> OpClass:
    found = _classes.get(id(op))  # an op hashes in Python
    if found is None:
        found = _classes[id(op)] = _classify(op) if isinstance(op, Op) else OpClass(op, op)
    return found


def _classify(op: Op) -> OpClass:
    written, random = ops.written_parameters(op), torch.Tag.nondeterministic_seeded in op.tags
    pure = ops.is_pure_aten(op) or op in _declared_pure
    view = ops.is_view(op) or ops.is_query(op)
    return OpClass(
        op=op,
        call=ops.direct_call(op),
        view=view,
        # A random op may have to run twice in the forward pass, which would spoil `rrelu_`'s input.
        replayable=pure and not (random and len(written) > 1),
        trusted=pure or op.namespace == "aten",
        written=written,
        allocates=ops.returns_new_tensor(op),
        stays_in_view=pure and not ops.is_out_variant(op),
        random=random,
        only_reads=ops.is_pure_aten(op) and not written and not random,
        scope="dtype" if ops.reads_no_flag(op) else "matmul" if ops.is_plain_matmul(op) else "any",
        reads_only_shape=ops.reads_only_shape(op),
        looks_up=op.overloadpacket in (aten.embedding, aten.index, aten.index_select, aten.gather, aten.take),
        plain_view=view
        and not (written or ops.hides_a_view(op) or op in (aten.detach.default, aten.lift_fresh.default)),
    )


def declare_pure(op: Op) -> None:
    _declared_pure.add(op)
    _classes.pop(id(op), None)


def targets_of(op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call is known to write."""
    targets: list[Any] = []
    for position, name in op_class.written:
        argument: Any = args[position] if position < len(args) else kwargs.get(name)
        targets += optree.tree_leaves(argument)
    return [target for target in targets if isinstance(target, Tensor)]


def has_dynamic_shape(op: Op, operands: Sequence[Tensor]) -> bool:
    if op is aten.index.Tensor:
        return any(operand.dtype is torch.bool for operand in operands[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def picks_indices(op: Op, operands: Sequence[Tensor], results: Sequence[Layout]) -> bool:
    """Whether noise in an operand's last bit, as from a GPU's atomics, could change an integer result."""
    if not any(result.dtype is torch.int64 for result in results):
        return False
    exempt = "pool" in op.name() or ops.is_matmul(op)  # their indices only route their own gradient
    return not exempt and any(operand.is_floating_point() for operand in operands)
