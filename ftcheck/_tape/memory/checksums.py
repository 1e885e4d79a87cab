"""Notice a write that bumps no version counter: through `.data`, numpy, a fused optimizer or a raw kernel.

Such a write matters only for a tensor that a backward pass recomputes from, and that autograd would not have
saved, such as a bias. For the others, the program is wrong without recomputation too.
"""

import weakref
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage

from ftcheck._tape.memory.layout import bytes_of
from ftcheck._torch.autograd import graph_task_id
from ftcheck._torch.dispatch import Bare
from ftcheck._torch.tensors import arm, can_arm_cuda, is_armed, kind_of
from ftcheck._util.state import is_capturing
from ftcheck.errors import RematError

_COLUMNS = 127  # a prime, so that moving rows or elements about changes the sums
_LONGEST_BIAS = 2**16  # in bytes

# A storage gets a new object whenever it is armed anew, since that would otherwise hide a write.
_armings = weakref.WeakKeyDictionary[UntypedStorage, object]()


def needs_a_checksum(tensor: Tensor, is_saved: bool) -> bool:
    """Autograd saves the bias of a layer norm, and never reads it."""
    if is_saved and (tensor.dim() != 1 or tensor.nbytes > _LONGEST_BIAS):
        return False
    return tensor.numel() > 0 and not tensor.is_meta and not is_capturing(tensor.device)


def _sums(tensor: Tensor) -> Tensor:
    """The bytes as a matrix of int64, summed by column, and then those that are left over."""
    if not tensor.is_contiguous():
        strides = tensor.stride()
        tensor = tensor[tuple(slice(None if step else 1) for step in strides)]
        tensor = tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    data = bytes_of(tensor)
    rows = (len(data) // (8 * _COLUMNS) - 1) | 1  # odd, or the sign bits of a negation would cancel
    if rows < 3:
        return data.clone()
    body, rest = (data.clone() if data.storage_offset() % 8 else data).tensor_split([8 * _COLUMNS * rows])
    return torch.cat([body.view(torch.int64).view(rows, _COLUMNS).sum(0).view(torch.uint8), rest])


class Checksum:
    """Of a dense tensor as it is now, or of the `part` of it that a lookup has read.

    To compare sums means waiting for a device. So on CUDA the storage is armed, and they are compared only if
    something has asked for a writable pointer since.
    """

    __slots__ = ("_arming", "_checked_in", "_sums")

    def __init__(self, tensor: Tensor, part: Tensor | None = None) -> None:
        self._arming, self._checked_in = None, -1
        with Bare():
            self._sums = _sums(tensor if part is None else part)
            if kind_of(tensor).cuda and can_arm_cuda(tensor):
                if not is_armed(tensor) or tensor.untyped_storage() not in _armings:
                    _armings[tensor.untyped_storage()] = object()
                self._arming = _armings[tensor.untyped_storage()] if arm(tensor) else None

    def matches(self, tensor: Tensor, part: Tensor | None = None) -> bool:
        """It looks once in each backward pass."""
        if (task := graph_task_id()) >= 0 and task == self._checked_in:
            return True
        if self._arming and is_armed(tensor) and _armings.get(tensor.untyped_storage()) is self._arming:
            return True
        with Bare():
            is_same = torch.equal(_sums(tensor if part is None else part), self._sums)
        self._checked_in = task if is_same else -1
        return is_same


def raise_overwritten(what: str) -> NoReturn:
    raise RematError(
        f"{what} has changed since the forward pass, by a write that autograd cannot see (.data, numpy, a "
        "fused optimizer or a raw kernel), and the backward pass recomputes from it. Move that write after the "
        "backward pass, or use a clone() of the tensor that was made outside remat and jit."
    )
