"""Which ranks an `axis` stands for."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ftcheck._guard.reads import Getter
from ftcheck._jit.step import current_watch


def _world() -> tuple[str, int, int] | None:
    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    return None if world is None else (world.group_name, world.rank(), world.size())


def group_of(axis: Any, caller: str) -> Any:
    """None if there is no process group, so that this process is alone."""
    if (watch := current_watch()) is not None:
        watch.add_getter(Getter("the default process group", _world))
    if axis is None:
        return None if _world() is None else dist.group.WORLD
    if isinstance(axis, DeviceMesh):
        if axis.ndim != 1:
            raise ValueError(f'{caller}: axis has {axis.ndim} dimensions. Pick one, as in mesh["data"].')
        return axis.get_group()
    if not isinstance(axis, dist.ProcessGroup):
        raise TypeError(
            f"{caller}: axis must be None, a process group that this rank is in, or a mesh of one dimension "
            f'such as mesh["data"], got {axis!r}'
        )
    return axis
