"""Before an op overwrites memory, rescue what the tape has kept of it."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ftcheck._tape.memory.kept import Kept, Patch, readers_of
from ftcheck._tape.memory.layout import copy_view, layout_of, same_bits
from ftcheck._torch.tensors import kind_of

SMALL_BYTES = 2**16  # up to this size, memory that may change unseen is copied
_SMALL = 8  # a write to less than an eighth of a tensor is undone, rather than the tensor copied


def is_small_write(target: Tensor) -> bool:
    return target.nbytes * _SMALL < target.untyped_storage().nbytes()


def before_write(target: Tensor, stays_in_view: bool, all_kept: list[weakref.ref[Kept]]) -> None:
    patch: Patch | None = None
    for kept in readers_of(target.untyped_storage()):
        if stays_in_view and target.nbytes * _SMALL < kept.tensor.nbytes:
            patch = patch or (layout_of(target, kind_of(target)), target.clone())
            kept.expect_write(patch)
            all_kept.append(weakref.ref(kept))
        else:
            kept.snapshot()


def before_reshape(target: Tensor, all_kept: list[weakref.ref[Kept]]) -> None:
    """Ops such as `t_` bump the version counter and change no element."""
    for kept in readers_of(target.untyped_storage()):
        kept.expect_write(None)
        all_kept.append(weakref.ref(kept))


@contextmanager
def possibly_written(suspects: Sequence[Tensor], may_wait: bool) -> Iterator[None]:
    """Around an op whose schema cannot be trusted. The copies stay only where it did write.

    To compare would mean waiting for a device. So there small copies always stay, and no large one is made.
    """
    readers = {kept for tensor in suspects for kept in readers_of(tensor.untyped_storage())}
    for kept in [kept for kept in readers if not (kept.tensor.is_cpu or may_wait)]:
        readers.remove(kept)
        if kept.tensor.nbytes <= SMALL_BYTES:
            kept.snapshot()
    copies = [(kept, copy_view(kept.contents())) for kept in readers]
    try:
        yield
    finally:
        for kept, copy in copies:
            if kept.is_stale() or not same_bits(kept.contents(), copy):
                kept.replace(copy)
