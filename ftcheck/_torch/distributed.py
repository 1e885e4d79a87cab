"""Process groups by name, the ops behind torch's collectives, and how FSDP shows that it is running."""

import sys
from datetime import timedelta
from typing import Any

import torch

from ftcheck._torch import optional, private
from ftcheck._torch.functorch import data_of
from ftcheck._torch.ops import Op, overloads

_NAMESPACES = "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"
_op_names = private("torch._C:_dispatch_get_all_op_names")

open_scope: Any = private("torch:ops.profiler._record_function_enter_new")  # of `record_function`


def is_dtensor(leaf: object) -> bool:
    """Under any transforms. Its module is slow to import, and there is no DTensor until someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(leaf, torch.Tensor) and isinstance(data_of(leaf), module.DTensor)


def group_named(name: str) -> Any:
    return private("torch.distributed.distributed_c10d:_resolve_process_group")(name)


def timeout_of(group: Any) -> timedelta:
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def device_of(group: Any) -> torch.device:
    """One that it can send from, and the CPU if that is one."""
    kinds = [device.type for device in group._device_types]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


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
