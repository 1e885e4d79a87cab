"""`stream`: a leaf of `xs` whose elements come from Python.

A scan goes over a stream's indices, and its step begins with an op that fetches the element. That op is pure,
so a region replays it and the graph of a backward step repeats it, and nothing holds a batch.
"""

import copy
import itertools
import json
import numbers
import secrets
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ftcheck._control.callbacks import apart
from ftcheck._guard.failures import Uncapturable
from ftcheck._jit.step import current_watch
from ftcheck._tape.memory.layout import buffer_of
from ftcheck._tape.ops.opclass import declare_pure
from ftcheck._tape.scopes import current_region
from ftcheck._torch import functorch, messages
from ftcheck._torch.compilers.tracing import is_real
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._transforms.common import check_count, is_array
from ftcheck._util.interrupts import entry_point
from ftcheck._util.objects import is_record
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

FROM_A_LOADER = (
    "A backward pass needs each batch again, in another order. Fix their order, and make a stream:\n"
    "    rows = list(loader.batch_sampler)\n"
    "    xs = ftcheck.stream(lambda i: loader.collate_fn([loader.dataset[j] for j in rows[i]]), len(rows))"
)
_DEEPEST = 8  # dataclasses inside each other
_READS_NO_DATA = Tensor.detach, Tensor.__len__, Tensor.size, Tensor.shape.__get__  # type: ignore[attr-defined]

_streams = weakref.WeakValueDictionary[int, "Stream"]()  # by the number in the handle


class _Wrappers(TorchFunctionMode):
    """Notes the wrapped tensors that a source reads. With the transforms suspended, torch would unwrap them."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = Flat((args, kwargs), "arguments").tensors if func not in _READS_NO_DATA else ()
        self.tensors += (tensor for tensor in given if functorch.level_of(tensor) > 0)
        return func(*args, **(kwargs or {}))


class Stream:
    """What `stream` returns. A graph takes its `handle` as an input, so streams that are alike share one."""

    guarded_attributes, is_known_by_attributes = ("handle", "length", "signature"), True

    def __init__(self, source: Callable[[int], Any], length: int | None) -> None:
        self._source, self.length, self._checksums = source, length, dict[int, int]()
        self._seeds, self._fetched = itertools.count(1), set[int]()
        _streams[number := secrets.randbits(63)] = self
        with apart():
            self.handle, self._number = torch.tensor(number, device="cpu"), number
            with _Wrappers() as read:
                self._first = first = self._load(0) if length != 0 else Flat(None, "batch")
            self._kinds = list(map(_kind_of, first.leaves))
            self._verified(0, first)
        if any(functorch.is_tracked(tensor) or functorch.has_tangent(tensor) for tensor in read.tensors):
            raise _depends_on_a_transform(0)
        self._layouts = json.dumps([(str(x.dtype), x.shape, str(x.device)) for x in first.tensors])
        self.signature = repr((first.drop_tensors().spec, self._kinds))

    def __repr__(self) -> str:
        return f"stream({self._source!r}, length={self.length})"

    def __reduce__(self) -> tuple[Any, ...]:
        return stream, (self._source, self.length)

    def in_this_trace(self) -> "Stream":
        """The same stream, with a constant of the trace as its handle."""
        vars(alias := object.__new__(Stream)).update(copy.copy(vars(self)))
        with functorch.down_to(0):
            alias.handle = torch.tensor(self._number, device="cpu")
        return alias

    def at(self, index: Tensor) -> Any:
        """An element, by an op."""
        if (region := current_region()) is not None:
            region.hold(self)
        with no_torch_function(), functorch.down_to(0):
            return self._first.rebuild(FETCH(*map(functorch.data_of, (self.handle, index)), self._layouts))

    def doubt(self) -> None:
        """Its data may have been changed, so `checksum` must fetch each batch anew."""
        self._fetched.clear()

    def checksum(self, index: int) -> int:
        if index not in self._fetched:
            self.fetch(index)
        return self._checksums[index]

    def fetch(self, index: int) -> list[Tensor]:
        """The tensors of an element. They are copies, since a source may use its memory again."""
        with apart():
            return self._verified(index, self._load(index))

    def _load(self, index: int) -> Flat:
        # A source that draws from the default generator without a seed then gives another batch each time.
        torch.default_generator.manual_seed(next(self._seeds))
        try:
            flat = Flat(self._source(index), "batch")
        except RuntimeError as error:
            if messages.ESCAPED_VMAP in str(error):
                raise _depends_on_a_transform(index) from error
            raise
        for _ in range(_DEEPEST):
            if not (records := [i for i, leaf in enumerate(flat.leaves) if is_record(leaf)]):
                break
            flat.open(records)
        for tensor in flat.tensors:
            if tensor.requires_grad or functorch.level_of(functorch.unwrap_dead(tensor)) > 0:
                raise _depends_on_a_transform(index)
            if not is_real(tensor):
                raise Uncapturable(*_READS_A_FAKE)
        is_data = lambda leaf: is_array(leaf) or isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__")
        leaves = (torch.as_tensor(leaf) if is_data(leaf) else leaf for leaf in flat.leaves)
        flat = Flat(flat.spec.unflatten(leaves), "batch").opened(lambda _: True, "stream", only=is_record)
        for held in flat.holders(lambda _: True):
            flat.refuse(held, "stream", "Or return a dict of its tensors.")
        return flat

    def _verified(self, index: int, flat: Flat) -> list[Tensor]:
        try:
            flat.arrange_like(self._first)
        except ValueError as error:
            raise RematError(f"stream: batch {index} is not like the first: {error}") from None
        for at, (kind, first) in enumerate(zip(map(_kind_of, flat.leaves), self._kinds, strict=True)):
            if kind != first:
                raise RematError(
                    f"stream: {flat.path(at)} is {kind} at step {index}, and {first} in the first batch. "
                    "Pad the batches to one shape or drop a short last one, and leave out what is no tensor."
                )
        tensors = [
            x.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format) for x in flat.tensors
        ]
        hosted = [tensor.cpu() for tensor in tensors]
        sums = b"".join(zlib.crc32(buffer_of(tensor)).to_bytes(4, "little") for tensor in hosted)
        checksum = int.from_bytes(sums, "little")
        if (difference := checksum ^ self._checksums.setdefault(index, checksum)) != 0:
            raise RematError(
                f"stream: {flat.path(flat.indices[(difference.bit_length() - 1) // 32])} of step {index} is "
                "not what it was when it was first fetched, so a gradient would be wrong. Seed any "
                "augmentation by the step's number. For other data or another order, make a new stream."
            )
        self._fetched.add(index)
        return tensors


_READS_A_FAKE = "the source of a stream reads a tensor of the jitted function", "Make the stream outside it."


def _kind_of(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)} on {leaf.device}"
    return repr(leaf)


def _depends_on_a_transform(index: int) -> RematError:
    return RematError(
        f"stream: batch {index} comes from a tensor that is differentiated or mapped, and no transform can "
        "follow it through a source. Stream the indices of its rows, and let the step close over that tensor."
    )


def stream_behind(tensor: Tensor) -> Stream | None:
    """The stream whose handle it is, if it is one."""
    return (
        _streams.get(int(tensor))
        if tensor.dtype is torch.int64 and tensor.is_cpu and not tensor.dim()
        else None
    )


def _empty_batch(handle: Tensor, index: Tensor, layouts: str) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
        for dtype, shape, device in json.loads(layouts)
    ]


_library = torch.library.Library("ftcheck", "FRAGMENT")
_library.define("fetch(Tensor handle, Tensor index, str layouts) -> Tensor[]")
_library.impl(
    "fetch", lambda handle, index, _: _streams[int(handle)].fetch(int(index)), "CompositeExplicitAutograd"
)
torch.library.register_fake("ftcheck::fetch", _empty_batch, lib=_library)
declare_pure(FETCH := torch.ops.ftcheck.fetch.default)


@entry_point
def stream(source: Any, length: int | None = None) -> Stream:
    """Batches for `scan` that are fetched when a pass needs them, so that only a few are held.

    A backward pass fetches each batch again, and raises `RematError` if it has changed. The first batch is
    fetched now. All others must have its structure, shapes and dtypes.

    Args:
        source: A function from the step's number to its batch, or a map-style `Dataset` of batches. A batch is
            a pytree of tensors, arrays and numbers.
        length: The number of batches. The default is `len(source)`, or else the length of the scan.

    Returns:
        A leaf for `xs`.

    >>> from ftcheck import scan
    >>> scan(lambda total, x: (total + x, None), torch.tensor(0), stream(lambda i: i * i, 4))[0]
    tensor(14)
    """
    check_count(length, "stream: length", 0)
    is_one_pass = isinstance(source, torch.utils.data.IterableDataset) or not hasattr(
        type(source), "__getitem__"
    )
    if is_one_pass and isinstance(source, Iterable):
        raise TypeError(f"stream: a {type(source).__name__} can only be read in order. {FROM_A_LOADER}")
    if is_one_pass and not callable(source):
        raise TypeError(
            f"stream: source must be a function or a map-style Dataset, got {type(source).__name__}"
        )

    def make() -> Stream:
        size = len(source) if hasattr(source, "__len__") and not is_one_pass else None
        if size is not None and length is not None and length > size:
            raise ValueError(f"stream: length is {length}, but the source has {size} batches")
        return Stream(source if is_one_pass else source.__getitem__, size if length is None else int(length))

    if (watch := current_watch()) is None:
        return make()
    with apart():
        watch.will_call(source)
        made = watch.made_once(make)
    return made.in_this_trace()


def with_batches(step: Callable[[Any, Any], Any], streams: dict[int, Stream], carry: Any, x: Any) -> Any:
    """Take a step. `streams` has the leaves of `x` that are indices, by their places among its leaves."""
    flat = Flat(x, "x").opened(lambda _: True, "scan", only=is_record)
    leaves: Sequence[Any] = [
        streams[i].at(leaf) if i in streams else leaf for i, leaf in enumerate(flat.leaves)
    ]
    return step(carry, flat.spec.unflatten(leaves))
