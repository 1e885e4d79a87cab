"""`vmap` over pytrees."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from torch import Tensor, nn

from ftcheck._torch import functorch
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.batching.again import of_no_examples, with_fills
from ftcheck._transforms.batching.batches import (
    Batch,
    Reduce,
    add_up,
    feature_counts,
    join,
    regrouped,
    repeating_draws,
    sums,
    with_batch_sizes,
)
from ftcheck._transforms.batching.groups import by_groups
from ftcheck._transforms.common import (
    check_callable,
    checked_chunk_size,
    is_array,
    is_collection,
    is_int,
    wraps,
)
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.rounding import widen_sums
from ftcheck._util.objects import is_only_attributes, is_record
from ftcheck._util.state import RandomState, is_capturing
from ftcheck._util.trees import Flat

P = ParamSpec("P")
R = TypeVar("R")
Randomness = Literal["error", "different", "same"]


def check_randomness(randomness: object, transform: str) -> None:
    if randomness not in get_args(Randomness):
        raise ValueError(f"{transform}: randomness must be 'error', 'different' or 'same', got {randomness!r}")


def _check_dims(dims: Any, name: str) -> None:
    flat = Flat(dims, name)
    for index, dim in enumerate(flat.leaves):
        if not is_int(dim):
            raise TypeError(f"vmap: {flat.path(index)} must be an int or None, got {dim!r}")


def _dims_of_leaves(args: Flat, in_dims: Any) -> list[int | None]:
    """One for each leaf, once the dataclasses that are to be mapped have been taken apart.

    With one int for all arguments, an object beside a mapped tensor is a constant, unless it could be a batch.
    """
    dims = args.match(tuple(in_dims) if isinstance(in_dims, list) else in_dims, "in_dims", prefix=True)
    may_be_mapped = lambda leaf: not (is_int(in_dims) and isinstance(leaf, nn.Module))
    if is_int(in_dims) and args.indices:
        size_of = lambda tensor: tensor.size(in_dims) if -tensor.dim() <= in_dims < tensor.dim() else None
        size = size_of(args.leaves[args.indices[0]])
        for i in args.holders(lambda tensor: size is not None and size_of(tensor) == size, may_be_mapped):
            raise TypeError(
                f"vmap: {args.path(i)} is a {type(args.leaves[i]).__name__} that holds a tensor of the batch's "
                f"size, {size}, so it could be mapped or shared. Give it a dimension or None of its own in "
                "in_dims, as in (0, None)."
            )
        return dims
    ancestors: list[tuple[int, ...]] = [()] * len(dims)
    while chosen := [i for i in args.holders(lambda _: True, may_be_mapped) if dims[i] is not None]:
        for i, leaf in ((i, args.leaves[i]) for i in chosen):
            if not (is_record(leaf) and is_only_attributes(leaf)) or id(leaf) in ancestors[i]:
                args.refuse(i, "vmap", "If all examples share it, give it None in in_dims.")
            ancestors[i] += (id(leaf),)
        origins = args.open(chosen)
        dims, ancestors = [dims[i] for i in origins], [ancestors[i] for i in origins]
    return dims


def _mapped_dims(args: Flat, in_dims: Any) -> dict[int, int]:
    """The dimension to map over, by the index of each leaf that has one."""
    mapped: dict[int, int] = {}
    dims = _dims_of_leaves(args, in_dims)
    for index, (leaf, dim) in enumerate(zip(args.leaves, dims, strict=True)):
        if dim is not None and (is_array(leaf) or (is_collection(leaf) and not is_int(in_dims))):
            raise TypeError(
                f"vmap: {args.path(index)} must be a tensor to be mapped, got {type(leaf).__name__}"
            )
        if dim is None or not isinstance(leaf, Tensor):
            continue
        if not -leaf.dim() <= dim < leaf.dim():
            raise ValueError(
                f"vmap: in_dims maps {args.path(index)} over dimension {dim}, but its shape is "
                f"{list(leaf.shape)}. Use None for a leaf that all examples share."
            )
        mapped[index] = int(dim) % leaf.dim()
    if not mapped:
        raise ValueError(f"vmap: in_dims={in_dims!r} maps over no tensor among the positional arguments")
    return mapped


def _batch_size(args: Flat, mapped: dict[int, int]) -> int:
    (first, size), *others = ((index, int(args.leaves[index].size(dim))) for index, dim in mapped.items())
    for index, other in others:
        if other != size:
            raise ValueError(
                f"vmap: batch sizes must be equal, but {args.path(first)} has {size} along dimension "
                f"{mapped[first]} and {args.path(index)} has {other} along dimension {mapped[index]}"
            )
    return size


@copyable
def vmap(
    fn: Callable[P, R],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
    reduce: Reduce | None = None,
) -> Callable[P, R]:
    """Map `fn` over a dimension of its positional arguments. Keyword arguments are not mapped.

    If `fn` branches on its data and the examples disagree, it is called again for each group of them.

    Args:
        fn: A function of one example.
        in_dims: The dimension to map over, or None: one for all, or a prefix tree of the arguments.
        out_dims: Where the batch goes in the output, likewise.
        randomness: Whether random ops are an error, differ between examples, or are the same.
        chunk_size: The most examples to run at once.
        reduce: "sum" or "mean", to add up the examples' tensors and not stack them. With `chunk_size`, only one
            chunk's results are held at a time, and the backward pass recomputes each chunk.

    Returns:
        A function of batches, which stacks the results of `fn`.

    Note:
        The fields of a dataclass or a `SimpleNamespace` are mapped. Any other object that is no pytree is a
        constant, unless it holds a tensor of the batch's size, which is ambiguous and a `TypeError`. One that
        `fn` returns is copied with its tensors stacked, unless it refers to itself or has a shape of its own.

        `fn` is also called again if it fills a tensor that it has made without the batch, which `x.new_zeros`
        avoids, or if the batch is empty. Only the later calls are watched for side effects, so one that
        happens just once goes unnoticed. With `chunk_size=1` there is never a second call.

        With `reduce`, two reverse passes hold a cotangent for every chunk's activations unless `fn` is
        jitted, and the memory of `torch.func.grad` grows with the number of chunks.

    >>> vmap(lambda t: t["x"] * t["k"], in_dims=({"x": 0, "k": None},))({"x": torch.ones(3), "k": 2})
    tensor([2., 2., 2.])
    """
    check_callable(fn, "vmap")
    _check_dims(in_dims, "in_dims")
    _check_dims(out_dims, "out_dims")
    check_randomness(randomness, "vmap")
    chunk_size = checked_chunk_size(chunk_size, "vmap")
    if reduce not in (None, *get_args(Reduce)):
        raise ValueError(f"vmap: reduce must be None, 'sum' or 'mean', got {reduce!r}")

    @wraps(fn)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        flat = Flat(args, "args")
        mapped = _mapped_dims(flat, in_dims)
        size, dims = _batch_size(flat, mapped), list(mapped.values())
        tensors, features = [flat.leaves[index] for index in mapped], feature_counts(args)
        roots = fn, args, kwargs

        def run(*examples: Tensor) -> R:
            replaced = dict(zip(mapped, examples, strict=True))
            example = flat.rebuild(replaced.get(index, flat.leaves[index]) for index in flat.indices)
            return fn(*with_batch_sizes(example, features), **kwargs)

        def run_group(group: Sequence[Tensor]) -> Batch:
            return with_fills(lambda run: Batch(run, group, dims, out_dims, randomness), run, roots)

        def batch_of(chunk: Sequence[Tensor]) -> Batch:
            devices = [tensor.device for tensor in chunk]
            can_rewind = randomness == "same" and not (is_tracing() or any(map(is_capturing, devices)))
            start = RandomState(devices) if can_rewind else None
            if not size:
                return of_no_examples(run_group, chunk, dims, roots)
            return regrouped(*by_groups(run_group, chunk, dims, functorch.current_level() + 1, start, roots))

        if chunk_size is None or size <= chunk_size:
            return (
                join([batch_of(tensors)])
                if reduce is None
                else add_up([batch_of(tensors).summed()], reduce, size)
            )
        start = next_sequence_number()
        chunks = zip(*(t.split(chunk_size, dim) for t, dim in zip(tensors, dims, strict=True)), strict=True)
        if randomness == "same":
            batch_of = repeating_draws(batch_of, tensors)  # type: ignore[assignment]
        result = (
            join(list(map(batch_of, chunks)))
            if reduce is None
            else add_up(sums(batch_of, chunks), reduce, size)
        )
        widen_sums(result, start, -(-size // chunk_size))
        return result

    return vectorized
