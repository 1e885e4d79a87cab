"""`vmap` over pytrees."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from ftcheck._rules.routing import exact_layers
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import is_tracing
from ftcheck._transforms.common import check_callable, check_chunk_size, flat_result, is_array, is_int, wraps
from ftcheck._transforms.groups import by_groups
from ftcheck._transforms.mixed.calls import show_before_wrapping
from ftcheck._transforms.refusals import explaining_refusals
from ftcheck._transforms.remat import rematerialize
from ftcheck._util.state import CollectGenerators, RandomState, is_capturing
from ftcheck._util.trees import Flat, torch_nodes
from ftcheck.errors import RematError
from ftcheck.policies import save_nothing

P = ParamSpec("P")
R = TypeVar("R")
Randomness = Literal["error", "different", "same"]
Reduce = Literal["sum", "mean"]


def check_randomness(randomness: object, transform: str) -> None:
    if randomness not in get_args(Randomness):
        raise ValueError(f"{transform}: randomness must be 'error', 'different' or 'same', got {randomness!r}")


def _check_dims(dims: Any, name: str) -> None:
    flat = Flat(dims, name)
    for index, dim in enumerate(flat.leaves):
        if not is_int(dim):
            raise TypeError(f"vmap: {flat.path(index)} must be an int or None, got {dim!r}")


def _mapped_dims(args: Flat, in_dims: Any) -> dict[int, int]:
    """The dimension to map over, by the index of each leaf that has one."""
    mapped: dict[int, int] = {}
    dims = args.match(tuple(in_dims) if isinstance(in_dims, list) else in_dims, "in_dims", prefix=True)
    for index, (leaf, dim) in enumerate(zip(args.leaves, dims, strict=True)):
        if dim is not None and is_array(leaf):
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


def _tensordicts(tree: Any) -> list[tuple[Any, Tensor]]:
    """Each TensorDict that holds a tensor, with one of them."""
    found = (node for node in torch_nodes(tree) if isinstance(getattr(node, "batch_size", None), torch.Size))
    return [(node, tensors[0]) for node in found if (tensors := Flat(node, "").tensors)]


def _feature_counts(tree: Any) -> list[int]:
    return [tensor.dim() - len(node.batch_size) for node, tensor in _tensordicts(tree)]


def _with_batch_sizes(tree: R, features: list[int]) -> R:
    """A TensorDict has a shape of its own, which must lose or gain the dimension that its tensors have."""
    for (node, tensor), count in zip(_tensordicts(tree) if features else (), features, strict=False):
        node.batch_size = tensor.shape[: max(tensor.dim() - count, 0)]
    return tree


class _Batch:
    """One vectorized call. Its mapped outputs have the batch first."""

    def __init__(
        self,
        run: Callable[..., Any],
        tensors: Sequence[Tensor],
        dims: Sequence[int],
        out_dims: Any,
        randomness: str,
    ) -> None:
        def body(*examples: Tensor) -> list[Tensor]:
            with exact_layers() as routing, explaining_refusals():
                routing.splittable.add(level := functorch.current_level())
                try:
                    self.output = flat_result(result := run(*examples), "output", "vmap")
                finally:
                    routing.splittable.discard(level)
            self.features = _feature_counts(result)
            is_single = self.output.spec.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1
            self.dims = self.output.match(out_dims[0] if is_single else out_dims, "out_dims", prefix=True)
            for index in self.output.indices:
                self._check(index)
            self.mapped = [index for index in self.output.indices if self.dims[index] is not None]
            return [self.output.leaves[index] for index in self.mapped]

        self.dtypes: list[torch.dtype] = []  # of the mapped outputs, before they were summed
        stacked = torch.vmap(body, tuple(dims), 0, randomness)(*show_before_wrapping(tensors))
        for index, tensor in zip(self.mapped, stacked, strict=True):
            self.output.leaves[index] = tensor

    def summed(self) -> "_Batch":
        """Half precision adds up in float32."""
        self.dtypes = [self.output.leaves[index].dtype for index in self.mapped]
        for index, dtype in zip(self.mapped, self.dtypes, strict=True):
            is_half = dtype.is_floating_point and dtype.itemsize < 4
            self.output.leaves[index] = self.output.leaves[index].sum(
                0, dtype=torch.float32 if is_half else None
            )
        return self

    def _check(self, index: int) -> None:
        leaf, dim = self.output.leaves[index], self.dims[index]
        if dim is None and functorch.level_of(leaf) == functorch.current_level():
            raise ValueError(
                f"vmap: out_dims is None for {self.output.path(index)}, but it differs between examples"
            )
        if dim is not None and not -leaf.dim() - 1 <= dim <= leaf.dim():
            raise ValueError(
                f"vmap: out_dims puts the batch of {self.output.path(index)} at dimension {dim}, but one "
                f"example's shape is {list(leaf.shape)}"
            )


def _regrouped(groups: list[_Batch], places: Tensor | None) -> _Batch:
    """One batch in the order of the examples, from those of groups that took different branches."""
    first, *others = groups
    if places is None:
        return first
    shapes = lambda group: [
        (x.shape[i in group.mapped :], x.dtype)
        for i, x in zip(group.output.indices, group.output.tensors, strict=True)
    ]
    if not all(first.output.is_like(each.output) and shapes(each) == shapes(first) for each in others):
        raise RematError(
            "vmap: fn must return the same structure, shapes, dtypes and constants on every branch"
        )
    for index in first.output.indices:
        parts = [group.output.leaves[index] for group in groups]
        if index in first.mapped:
            first.output.leaves[index] = torch.cat(parts)[places.to(parts[0].device)]
        elif not all(each is parts[0] or torch.equal(each, parts[0]) for each in parts):
            raise ValueError(
                f"vmap: out_dims is None for {first.output.path(index)}, but it differs between examples"
            )
    return first


def _repeating_draws(batch_of: Callable[[Any], _Batch], tensors: Sequence[Tensor]) -> Callable[[Any], _Batch]:
    random_state = RandomState(tensor.device for tensor in tensors)

    def run(chunk: Any) -> _Batch:
        random_state.rewind()
        with CollectGenerators(random_state):
            return batch_of(chunk)

    return run


def _sums(batch_of: Callable[[Any], _Batch], chunks: Iterable[Any]) -> Iterator[_Batch]:
    """Each chunk is a region, unless the first shows that reverse mode does not follow the results."""
    is_tracked = True
    for chunk in chunks:
        sum_of_a_chunk = lambda chunk=chunk: batch_of(chunk).summed()
        batch = rematerialize(sum_of_a_chunk, save_nothing, False, (), {}) if is_tracked else sum_of_a_chunk()
        is_tracked = any(map(functorch.is_tracked, batch.output.tensors))
        yield batch


def _total(batches: Iterable[_Batch], reduce: Reduce, size: int) -> Any:
    first = next(batches := iter(batches))
    leaves = first.output.leaves
    for batch in batches:
        _check_structure(batch, first)
        for index in first.mapped:
            leaves[index], batch.output.leaves[index] = leaves[index] + batch.output.leaves[index], None
    for index, dtype in zip(first.mapped, first.dtypes, strict=True):
        total = leaves[index] / size if reduce == "mean" else leaves[index]
        leaves[index] = total.to(dtype) if dtype.is_floating_point else total
    return _with_batch_sizes(first.output.spec.unflatten(leaves), first.features)


def _check_structure(batch: _Batch, first: _Batch) -> None:
    if batch.output.spec != first.output.spec:
        raise ValueError("vmap: fn must return the same structure for every chunk")


def _join(batches: list[_Batch]) -> Any:
    first = batches[0]
    for batch in batches:
        _check_structure(batch, first)
    leaves = list(first.output.leaves)
    for index in first.mapped:
        if len(batches) > 1:
            leaves[index] = torch.cat([batch.output.leaves[index] for batch in batches])
            for batch in batches:
                batch.output.leaves[index] = None  # so that the output is never held twice over
        if first.dims[index] != 0:
            leaves[index] = leaves[index].movedim(0, first.dims[index])
    return _with_batch_sizes(first.output.spec.unflatten(leaves), first.features)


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

    >>> vmap(lambda t: t["x"] * t["k"], in_dims=({"x": 0, "k": None},))({"x": torch.ones(3), "k": 2})
    tensor([2., 2., 2.])
    """
    check_callable(fn, "vmap")
    _check_dims(in_dims, "in_dims")
    _check_dims(out_dims, "out_dims")
    check_randomness(randomness, "vmap")
    check_chunk_size(chunk_size, "vmap")
    if reduce not in (None, *get_args(Reduce)):
        raise ValueError(f"vmap: reduce must be None, 'sum' or 'mean', got {reduce!r}")

    @wraps(fn)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        flat = Flat(args, "args")
        mapped = _mapped_dims(flat, in_dims)
        size, dims = _batch_size(flat, mapped), list(mapped.values())
        tensors, features = [flat.leaves[index] for index in mapped], _feature_counts(args)

        def run(*examples: Tensor) -> R:
            replaced = dict(zip(mapped, examples, strict=True))
            example = flat.rebuild(replaced.get(index, flat.leaves[index]) for index in flat.indices)
            return fn(*_with_batch_sizes(example, features), **kwargs)

        def batch_of(chunk: Sequence[Tensor]) -> _Batch:
            devices = [each.device for each in chunk]
            can_rewind = randomness == "same" and not (is_tracing() or any(map(is_capturing, devices)))
            start = RandomState(devices) if can_rewind else None
            run_group = lambda group: _Batch(run, group, dims, out_dims, randomness)
            return _regrouped(*by_groups(run_group, chunk, dims, functorch.current_level() + 1, start))

        if chunk_size is None or size <= chunk_size:
            return (
                _join([batch_of(tensors)])
                if reduce is None
                else _total([batch_of(tensors).summed()], reduce, size)
            )
        chunks = zip(*(t.split(chunk_size, dim) for t, dim in zip(tensors, dims, strict=True)), strict=True)
        if randomness == "same":
            batch_of = _repeating_draws(batch_of, tensors)  # type: ignore[assignment]
        return (
            _join(list(map(batch_of, chunks)))
            if reduce is None
            else _total(_sums(batch_of, chunks), reduce, size)
        )

    return vectorized
