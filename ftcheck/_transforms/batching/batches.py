"""One vectorized call, and the ways to put the results of several together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from ftcheck._rules.routing import exact_layers
from ftcheck._torch import functorch
from ftcheck._transforms.common import flat_result
from ftcheck._transforms.mixed.calls import show_before_wrapping
from ftcheck._transforms.refusals import explaining_refusals
from ftcheck._transforms.remat import rematerialize
from ftcheck._transforms.rounding import without_autocast_cache
from ftcheck._util.state import CollectGenerators, RandomState
from ftcheck._util.trees import Flat, torch_nodes
from ftcheck.errors import RematError
from ftcheck.policies import save_nothing

R = TypeVar("R")
Reduce = Literal["sum", "mean"]


def _tensordicts(tree: Any) -> list[tuple[Any, Tensor]]:
    """Each TensorDict that holds a tensor, with one of them."""
    found = (node for node in torch_nodes(tree) if isinstance(getattr(node, "batch_size", None), torch.Size))
    return [(node, tensors[0]) for node in found if (tensors := Flat(node, "").tensors)]


def feature_counts(tree: Any) -> list[int]:
    return [tensor.dim() - len(node.batch_size) for node, tensor in _tensordicts(tree)]


def with_batch_sizes(tree: R, features: list[int]) -> R:
    """A TensorDict has a shape of its own, which must lose or gain the dimension that its tensors have."""
    for (node, tensor), count in zip(_tensordicts(tree) if features else (), features, strict=False):
        node.batch_size = tensor.shape[: max(tensor.dim() - count, 0)]
    return tree


class Batch:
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
                questions = routing.questions
                try:
                    self.output = flat_result(result := run(*examples), "output", "vmap")
                    if routing.picks:
                        routing.picks.check_at_the_end(self.output.tensors)
                finally:
                    routing.splittable.discard(level)
            self.features, self.has_branched = feature_counts(result), routing.questions > questions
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
        # Read out here, since an example of a nested tensor neither has a shape nor says that it is nested.
        pairs = zip(self.output.spec.paths(), self.output.leaves, strict=True)
        self.metas = {
            path: (None if x.is_nested else x.shape[1:], x.dtype) for path, x in pairs if isinstance(x, Tensor)
        }

    def summed(self) -> "Batch":
        """Half precision adds up in float32."""
        self.dtypes = [self.output.leaves[index].dtype for index in self.mapped]
        for index, dtype in zip(self.mapped, self.dtypes, strict=True):
            is_half = dtype.is_floating_point and dtype.itemsize < 4
            self.output.leaves[index] = self.output.leaves[index].sum(
                0, dtype=torch.float32 if is_half else None
            )
        return self

    def arrange_like(self, first: "Batch") -> None:
        """Put each output where `first` has the one of the same key path, and check that they can be joined."""
        if not (self.has_branched or first.has_branched):
            try:
                self.output.arrange_like(first.output)
            except ValueError as error:
                raise ValueError(
                    f"vmap: fn must return the same structure for every chunk, but {error}"
                ) from None
            return
        if not self.output.is_like(first.output) or self.metas != first.metas:
            raise RematError(
                "vmap: fn must return the same structure, shapes, dtypes and constants on every branch"
            )
        for index in set(first.output.indices).difference(first.mapped):
            ours, theirs = self.output.leaves[index], first.output.leaves[index]
            if ours is not theirs and not torch.equal(ours, theirs):
                raise ValueError(
                    f"vmap: out_dims is None for {self.output.path(index)}, but it differs between examples"
                )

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


def regrouped(groups: list[Batch], places: Tensor | None) -> Batch:
    """One batch in the order of the examples, from those of groups that took different branches."""
    first, *others = groups
    if places is None:
        return first
    for group in others:
        group.arrange_like(first)
    for index in first.mapped:
        parts = [group.output.leaves[index] for group in groups]
        first.output.leaves[index] = torch.cat(parts)[places.to(parts[0].device)]
    return first


def repeating_draws(batch_of: Callable[[Any], Batch], tensors: Sequence[Tensor]) -> Callable[[Any], Batch]:
    random_state = RandomState(tensor.device for tensor in tensors)

    def run(chunk: Any) -> Batch:
        random_state.rewind()
        with CollectGenerators(random_state):
            return batch_of(chunk)

    return run


def sums(batch_of: Callable[[Any], Batch], chunks: Iterable[Any]) -> Iterator[Batch]:
    """Each chunk is a region, unless the first shows that reverse mode does not follow the results."""
    is_tracked = True
    for chunk in chunks:
        sum_of_a_chunk = lambda chunk=chunk: batch_of(chunk).summed()
        with without_autocast_cache():
            batch = (
                rematerialize(sum_of_a_chunk, save_nothing, False, (), {}) if is_tracked else sum_of_a_chunk()
            )
        is_tracked = any(map(functorch.is_tracked, batch.output.tensors))
        yield batch


def add_up(batches: Iterable[Batch], reduce: Reduce, size: int) -> Any:
    first = next(batches := iter(batches))
    leaves = first.output.leaves
    for batch in batches:
        batch.arrange_like(first)
        for index in first.mapped:
            leaves[index], batch.output.leaves[index] = leaves[index] + batch.output.leaves[index], None
    for index, dtype in zip(first.mapped, first.dtypes, strict=True):
        total = leaves[index] / size if reduce == "mean" else leaves[index]
        leaves[index] = total.to(dtype) if dtype.is_floating_point else total
    return with_batch_sizes(first.output.spec.unflatten(leaves), first.features)


def join(batches: list[Batch]) -> Any:
    first = batches[0]
    for batch in batches[1:]:
        batch.arrange_like(first)
    leaves = list(first.output.leaves)
    for index in first.mapped:
        if len(batches) > 1:
            leaves[index] = torch.cat([batch.output.leaves[index] for batch in batches])
            for batch in batches:
                batch.output.leaves[index] = None  # so that the output is never held twice over
        if first.dims[index] != 0:
            leaves[index] = leaves[index].movedim(0, first.dims[index])
    return with_batch_sizes(first.output.spec.unflatten(leaves), first.features)
