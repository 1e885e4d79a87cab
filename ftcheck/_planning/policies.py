"""The policies that look at a whole region before they choose."""

from collections.abc import Iterable
from dataclasses import dataclass

from ftcheck._planning.sizes import parse_size
from ftcheck._torch import ops
from ftcheck.policies import Names, OpCall, Ops, Planner, Policy, matchable_overloads


@dataclass(frozen=True)
class MinCut(Planner):
    save_ops: Ops
    save_names: Names
    recompute_ops: Ops
    recompute_names: Names

    def tag(self, call: OpCall) -> bool | None:
        """True for `save`, False for `recompute`. A name is more specific than an op, so it wins."""
        tags = (self.save_names, self.recompute_names, self.save_ops, self.recompute_ops)
        return next((i % 2 == 0 for i, tag in enumerate(tags) if tag(call)), None)

    def __call__(self, call: OpCall) -> bool:
        """What to hold until the cut is known. Any cut can be reached from these by cheap ops."""
        tag = self.tag(call)
        return ops.is_matmul(call.op) if tag is None else tag

    def __repr__(self) -> str:
        groups = {
            "save": (self.save_ops, self.save_names),
            "recompute": (self.recompute_ops, self.recompute_names),
        }
        tags = {
            key: [
                *sorted({str(op.overloadpacket) for op in by_op.overloads}),
                *map(repr, sorted(by_name.names)),
            ]
            for key, (by_op, by_name) in groups.items()
        }
        arguments = (f"{key}=[{', '.join(each)}]" for key, each in tags.items() if each)
        return f"min_cut({', '.join(arguments)})"


@dataclass(frozen=True)
class Budget(Planner):
    limit: int

    def __call__(self, call: OpCall) -> bool:
        return False  # no op decides on its own

    def __repr__(self) -> str:
        return f"memory_budget({self.limit})"


def min_cut(*, save: Iterable[object] = (), recompute: Iterable[object] = ()) -> Policy:
    """Keep the fewest bytes from which the backward pass can run without repeating a matmul.

    Convolutions and fused attention count as matmuls. Each tag is an op or a `checkpoint_name`.

    Args:
        save: Always kept, if the backward pass depends on it.
        recompute: Never kept, and repeated even if it is a matmul.

    >>> min_cut(recompute=["scores"])
    min_cut(recompute=['scores'])
    """
    parts: list[tuple[frozenset[ops.Op], frozenset[str]]] = []
    for tags in (save, recompute):
        each = (
            [tags]
            if isinstance(tags, str) or not isinstance(tags, Iterable) or ops.overloads(tags)
            else list(tags)
        )
        overloads = (
            one for tag in each if not isinstance(tag, str) for one in matchable_overloads(tag, "min_cut")
        )
        parts.append((frozenset(overloads), frozenset(tag for tag in each if isinstance(tag, str))))
    (save_ops, save_names), (recompute_ops, recompute_names) = parts
    if both := sorted(map(str, (save_ops & recompute_ops) | (save_names & recompute_names))):
        raise ValueError(f"min_cut: {both[0]} is tagged both save and recompute")
    return MinCut(Ops(save_ops), Names(save_names), Ops(recompute_ops), Names(recompute_names))


def memory_budget(limit: float | str) -> Policy:
    """Keep as much as lets the region's forward and backward passes peak within `limit`.

    The limit covers what those passes allocate, gradients included, and not the region's inputs.
    It is a number of bytes, or text such as "2GiB", "2 GB", "512mb" or "1.5G".

    >>> memory_budget("1.5 KiB")
    memory_budget(1536)
    """
    return Budget(parse_size(limit))
