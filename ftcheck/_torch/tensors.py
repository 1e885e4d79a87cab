"""What a tensor is made of: its kind, its lazy bits, its version counter and its storage's state."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, UntypedStorage

from ftcheck._torch import private
from ftcheck._torch.dispatch import alias, mode_count, modes_are_active, no_modes, versioning
from ftcheck.errors import RematError

_keys = private("torch._C:_dispatch_keys")
_key = private("torch._C:_parse_dispatch_key")
_lazy_clone = private("torch:_lazy_clone")
_neg_view: Callable[[Tensor], Tensor] = private("torch:_neg_view")
_storage_use_count = private("torch._C:_storage_Use_Count")
_set_conj = private("torch._C:_set_conj")
_set_neg = private("torch._C:_set_neg")
FakeTensor: Any = private("torch._subclasses.fake_tensor:FakeTensor")
_NO_DISPATCH = private("torch._C:_disabled_torch_dispatch_impl")
private("torch:Tensor._version")

version: Callable[[Tensor], int] = attrgetter("_version")
is_zero_tensor: Callable[[Tensor], bool] = private("torch:Tensor._is_zerotensor")
is_view: Callable[[Tensor], bool] = private("torch:Tensor._is_view")
is_armed: Callable[[Tensor], bool] = private("torch._C:_is_cow_tensor")

_NOT_DENSE = (
    "Batched",
    "FuncTorchBatched",
    "FuncTorchGradWrapper",
    "Functionalize",
    "MkldnnCPU",
    "NestedTensor",
    "Quantized",
    "Sparse",
    "SparseCsr",
    "ZeroTensor",
    "XLA",
    "Lazy",
)


class TensorKind(NamedTuple):
    """What a tensor's dispatch keys say about it."""

    dense: bool  # strided numbers in a storage, with no behaviour of its own
    conj: bool
    neg: bool
    versioned: bool  # false for a tensor made in inference mode
    cpu: bool
    cuda: bool


_kinds: dict[tuple[type, int], TensorKind] = {}


def kind_of(tensor: Tensor) -> TensorKind:
    keys = _keys(tensor)
    signature = type(tensor), keys.raw_repr()
    kind = _kinds.get(signature)
    if kind is None:
        has = lambda name: bool(keys.has(_key(name)))
        fake = type(tensor) is FakeTensor
        dense = not any(map(has, _NOT_DENSE)) and (fake or not has("Python"))
        bits = has("Conjugate"), has("Negative"), has("ADInplaceOrView")
        kind = _kinds[signature] = TensorKind(dense, *bits, has("CPU") and not fake, has("CUDA") and not fake)
    return kind


def dense_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, Tensor) and kind_of(leaf).dense]


def has_own_dispatch(types: tuple[Any, ...]) -> bool:
    """Whether a subclass among a handler's `types` will turn the op into other ops."""
    return any(cls is not FakeTensor and cls.__torch_dispatch__ is not _NO_DISPATCH for cls in types)


def set_bits(tensor: Tensor, *, conj: bool, neg: bool) -> None:
    _set_conj(tensor, conj)
    _set_neg(tensor, neg)


def flip_bits(tensor: Tensor, *, conj: bool, neg: bool) -> Tensor:
    """A view with these bits the other way round."""
    tensor = tensor.conj() if conj else tensor
    return _neg_view(tensor) if neg else tensor


@cache
def _nothing(device: torch.device | None) -> Tensor:
    return torch.empty(0, device=device or "cpu")


def counter_of(tensor: Tensor) -> Tensor:
    """A tensor that shares the version counter of dense `tensor`, and holds none of its memory."""
    if modes_are_active():
        with no_modes():
            return counter_of(tensor)
    counter = alias(tensor)
    if type(tensor) is not FakeTensor:
        counter.data = _nothing(None if counter.is_cpu else counter.device)
    return counter


def with_counter(tensor: Tensor, counter: Tensor) -> Tensor:
    """`tensor`, such that a write to it bumps `counter`."""
    result = alias(counter)
    result.data = tensor
    return result


def owner_count(tensor: Tensor) -> int:
    """How many tensors share its storage. The storage's Python object is one owner more."""
    return int(_storage_use_count(tensor.untyped_storage()._cdata)) - 1


def arm(tensor: Tensor) -> bool:
    """Make a storage copy-on-write with no other owner. Returns whether that was possible.

    Nothing is ever copied, but the first request for a writable pointer clears `is_armed`.
    """
    try:
        if mode_count() and modes_are_active():
            with no_modes():
                _lazy_clone(tensor)
        else:
            _lazy_clone(tensor)
    except RuntimeError:  # the memory belongs to another library
        return False
    return is_armed(tensor)


def disarm(storage: UntypedStorage) -> None:
    try:
        storage.data_ptr()
    except RuntimeError as error:  # since torch 2.13, resizing a copy-on-write storage ruins it
        raise RematError(
            "the memory of a tensor that remat is tracking was freed or resized through its storage. Do that "
            "outside remat. If FSDP shards it, put remat inside each FSDP unit and not around any, as "
            "ftcheck.remat_modules does."
        ) from error


_cuda_stays_put: list[bool] = []  # known once the first CUDA tensor has been tried


def can_arm_cuda(example: Tensor | None = None) -> bool:
    """Whether arming and disarming leave CUDA memory where it is. A later torch may copy it."""
    if not _cuda_stays_put and example is not None:
        address = example.data_ptr()
        _cuda_stays_put.append(arm(example) and example.data_ptr() == address)
    return all(_cuda_stays_put)


def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """Keep its memory from reuse until `stream` is done. The allocator would skip an armed storage."""
    if was_armed := is_armed(tensor):
        disarm(tensor.untyped_storage())
    with no_modes(), versioning(False):
        tensor.record_stream(stream)
    if was_armed:
        arm(tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    """What it is a view of."""
    return tensor._base
