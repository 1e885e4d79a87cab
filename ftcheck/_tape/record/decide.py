"""Step one: decide whether a call of a replayable op goes on the tape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import OpClass, targets_of
from ftcheck._tape.storages import Slot, Storages
from ftcheck._tape.tape import OpArguments, split
from ftcheck._torch import dispatch, ops
from ftcheck._torch.tensors import TensorKind, kind_of
from ftcheck._util.sites import COMPILED, Site, user_site

_CPU = torch.device("cpu")


@dataclass(slots=True)
class PendingNode:
    """A call that is to go on the tape. The lists have one entry for each tensor argument."""

    op_class: OpClass
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: OpArguments
    tensors: list[Tensor]
    kinds: list[TensorKind]
    storages: list[UntypedStorage]
    slots: list[Slot | None]
    written: tuple[int, ...]  # positions in the lists
    device: torch.device
    draws: bool
    site: Site

    @property
    def is_on_the_cpu(self) -> bool:
        return self.device is _CPU or self.device.type == "cpu"  # the first is much quicker


def decide(
    op_class: OpClass, args: Sequence[Any], kwargs: dict[str, Any], table: Storages, verify: bool
) -> PendingNode | None:
    """None if the call must run just once, by one of these rules.

    1. A tensor is sparse, nested, a subclass or otherwise not dense.
    2. Inductor's code made the call. It reuses its buffers, in kernels that the dispatcher never sees.
    3. Inference mode is on, so the results have no version counters.
    4. It draws random numbers while a tracer runs, where a replay would draw again.
    5. Its results are uninitialized, and `verify` would take a replay's for a fault.
    6. All that it does is write to inputs, which have no tripwire.
    """
    op, site = op_class.op, user_site(skip=3)
    arguments, tensors = split(args, kwargs)
    kinds, storages, slots, device = [], [], [], _CPU
    for tensor in tensors:
        kinds.append(kind := kind_of(tensor))
        if not kind.dense:  # rule 1
            return None
        storages.append(storage := tensor.untyped_storage())
        slots.append(table.find(tensor, storage))
        if not kind.cpu:  # scalars may stay on the CPU beside tensors that are not
            device = tensor.device
    written: tuple[int, ...] = ()
    if op_class.written:
        targets = targets_of(op_class, args, kwargs)
        written = tuple([i for i, tensor in enumerate(tensors) if any(tensor is target for target in targets)])
    draws = op_class.random and rng.draws(op, args, kwargs)
    if (
        site is COMPILED  # rule 2
        or torch.is_inference_mode_enabled()  # rule 3
        or (draws and dispatch.is_tracing())  # rule 4
        or (verify and ops.is_uninitialized(op))  # rule 5
        or not (op_class.allocates or any((slot := slots[i]) and slot.value for i in written))  # rule 6
    ):
        return None
    device = kwargs.get("device") or device
    return PendingNode(
        op_class, args, kwargs, arguments, tensors, kinds, storages, slots, written, device, draws, site
    )
