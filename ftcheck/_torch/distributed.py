"""The ops behind torch.distributed's functional collectives, and how FSDP shows that it is running."""

from typing import Any

from ftcheck._torch import optional, private
from ftcheck._torch.ops import Op, overloads

_NAMESPACES = "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"
_op_names = private("torch._C:_dispatch_get_all_op_names")

open_scope: Any = private("torch:ops.profiler._record_function_enter_new")  # of `record_function`


def collective_ops() -> list[Any]:
    """Each packet and overload that communicates."""
    names = {tuple(name.partition(".")[0].split("::")) for name in _op_names() if name.startswith(_NAMESPACES)}
    packets = [optional(f"torch:ops.{space}.{name}") for space, name in names if "wait" not in name]
    return [op for packet in packets if packet for op in (packet, *overloads(packet))]


def is_collective(op: object) -> bool:
    """Whether it is the op behind a function such as `all_reduce`, which takes a process group."""
    return isinstance(op, Op) and op.namespace == "c10d"


def is_fsdp_scope(name: str) -> bool:
    return name.startswith(("FSDP::", "FullyShardedDataParallel."))
