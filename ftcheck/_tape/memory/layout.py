"""How a tensor lies in its storage, and copies that respect it. All of it runs below autograd."""

import ctypes
import math
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ftcheck._torch.tensors import FakeTensor, TensorKind, flip_bits, set_bits


class Layout(NamedTuple):
    """With a storage, this is all of a tensor. So views need no place on the tape."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    conj: bool = False
    neg: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def view(self, base: Tensor) -> Tensor:
        """This layout on the storage of `base`, sharing its version counter where the dtype allows."""
        if type(base) is FakeTensor:
            return self._traced_view(base)
        if base.dtype is not self.dtype:
            return self.on(base.untyped_storage())
        bits = (base.is_conj(), base.is_neg()) if self.dtype.is_complex else (False, base.is_neg())
        if bits != (self.conj, self.neg):
            tensor = base.as_strided(self.shape, self.stride, self.offset)
            set_bits(tensor, conj=self.conj, neg=self.neg)
            return tensor
        if base.shape == self.shape and base.stride() == self.stride and base.storage_offset() == self.offset:
            return base
        return base.as_strided(self.shape, self.stride, self.offset)

    def _traced_view(self, base: Tensor) -> Tensor:
        """A tracer sees only ops, and not storages or bits."""
        base = flip_bits(base, conj=base.is_conj(), neg=base.is_neg())
        if base.dtype is not self.dtype:
            base = base.as_strided((base.untyped_storage().nbytes() // base.itemsize,), (1,), 0).view(
                self.dtype
            )
        if (base.shape, base.stride(), base.storage_offset()) != (self.shape, self.stride, self.offset):
            base = base.as_strided(self.shape, self.stride, self.offset)
        return flip_bits(base, conj=self.conj, neg=self.neg)

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        set_bits(tensor, conj=self.conj, neg=self.neg)
        return tensor

    def conform(self, tensor: Tensor) -> Tensor:
        """`tensor`, copied into this layout if a kernel or a hook chose another."""
        if (tensor.stride(), tensor.storage_offset(), tensor.dtype) == (self.stride, self.offset, self.dtype):
            return tensor
        storage = tensor.new_empty(self.offset + self.span, dtype=self.dtype)
        return self.view(storage).copy_(tensor)


_shared = lru_cache(maxsize=4096)(Layout)  # a long tape has few layouts, and the collector counts objects


def layout_of(tensor: Tensor, kind: TensorKind) -> Layout:
    return _shared(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), kind.conj, kind.neg)


def flat_layout(dtype: torch.dtype, nbytes: int) -> Layout:
    """The layout that covers a whole storage."""
    dtype = torch.uint8 if nbytes % dtype.itemsize else dtype
    return Layout(dtype, torch.Size([nbytes // dtype.itemsize]), (1,), 0)


@lru_cache(maxsize=4096)
def covering(layout: Layout, nbytes: int) -> Layout:
    """`layout`, less its lazy bits, if that covers a storage of this size. Otherwise a flat one."""
    if layout.nbytes == layout.span * layout.dtype.itemsize == nbytes:
        return layout._replace(conj=False, neg=False)
    return flat_layout(layout.dtype, nbytes)


def copy_storage(tensor: Tensor) -> Tensor:
    """A flat copy of everything in the storage of `tensor`."""
    return flat_layout(tensor.dtype, tensor.untyped_storage().nbytes()).view(tensor).clone()


def copy_view(tensor: Tensor) -> Tensor:
    """A copy of the elements of `tensor`, no larger than the memory that they occupy."""
    layout = Layout(tensor.dtype, tensor.shape, tensor.stride(), 0)
    if layout.span >= tensor.numel():
        return tensor.clone()
    span = tensor.as_strided((layout.span,), (1,)).clone()  # elements overlap, as after `expand`
    return span.as_strided(layout.shape, layout.stride, 0)


def bytes_of(tensor: Tensor) -> Tensor:
    packed = tensor.resolve_conj().resolve_neg().contiguous()
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8)


def buffer_of(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor on the CPU, which the caller must keep alive."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else bytearray()


def same_bits(left: Tensor, right: Tensor) -> bool:
    """False if that cannot be known."""
    if left.is_meta or type(left) is FakeTensor:
        return False
    return torch.equal(bytes_of(left), bytes_of(right))


def crc(tensor: Tensor) -> int:
    """For `verify`, which must also compare a tensor with one of another layout."""
    if tensor.numel() == 0 or tensor.untyped_storage().device.type == "meta":
        return 0
    data = bytes_of(tensor).to("cpu", copy=True)  # a pointer into the original would spring its tripwire
    return zlib.crc32(buffer_of(data))
