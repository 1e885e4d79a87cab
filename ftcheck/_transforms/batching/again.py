"""Two vectorized calls that torch fails on, and that succeed if the function is called again in another way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from ftcheck._guard.repeats import Repeat
from ftcheck._rules.fills import Extent, GivesABatch, NeedsABatch
from ftcheck._rules.routing import ExactLayers, exact_layers
from ftcheck._torch import functorch
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.nodes import all_nodes, leaf_of
from ftcheck._transforms.batching.batches import Batch
from ftcheck.errors import RematError

Run = Callable[..., Any]  # the function of one example


class _Attempts:
    """Made just before the first call of the function."""

    def __init__(self, routing: ExactLayers, roots: Sequence[Any]) -> None:
        self._written, self._writes, self._roots = routing.written, routing.written.count, roots
        self._made = tracing.storages_from_now_on() if is_tracing() else None

    @contextmanager
    def again(self, reason: str) -> Iterator[None]:
        def refuse(what: str, advice: str) -> NoReturn:
            raise RematError(
                f"vmap: {reason}, so fn must run again. That is not exact, since it {what}. {advice}"
            )

        if self._written.any_since(self._writes, but=self._made() if self._made else ()):
            refuse("writes to an argument or to a tensor from outside", "Return the new value.")
        # A capture follows the Python state itself.
        with nullcontext() if self._made else Repeat(self._roots, refuse).without_progress():
            yield


def with_fills(batch_of: Callable[[Run], Batch], run: Run, roots: Sequence[Any]) -> Batch:
    """`run` may fill tensors that it makes, as `_rules/fills.py` explains."""
    level, extents = functorch.current_level() + 1, set[Extent]()
    reason = ""
    context: AbstractContextManager[None] = nullcontext()

    def filling(*examples: Tensor) -> Any:
        with GivesABatch(examples[0], extents):
            return run(*examples)

    with exact_layers() as routing:
        attempts = _Attempts(routing, roots)
        while True:
            try:
                with context:
                    return batch_of(filling if extents else run)
            except RuntimeError as error:
                if not extents or type(error) is not RuntimeError:
                    raise
                raise RematError(
                    f"vmap: {reason}, so fn ran again with a batch for each new tensor of that size, and that "
                    f"failed. Make the tensor from an example, as with x.new_zeros. torch says: {error}"
                ) from error
            except NeedsABatch as need:
                if level not in need.levels:
                    raise
                if need.extent in extents:
                    raise RematError(
                        f"vmap: {need.site} writes to a tensor that all examples share. Write to a clone() "
                        "that fn makes, or map over that tensor too."
                    ) from None
                extents.add(need.extent)
                reason = f"{need.site} fills a tensor that has no batch"
            context = attempts.again(reason)


class _NoExamples(torch.autograd.Function):
    """None of the batch. It sends back no cotangent, since a zero could turn into NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(batch: Tensor) -> Tensor:
        return torch.empty(0, *batch.shape[1:], dtype=batch.dtype, device=batch.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> None:
        return None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return _NoExamples.forward(tangent)


def of_no_examples(
    batch_of: Callable[[Sequence[Tensor]], Batch],
    tensors: Sequence[Tensor],
    dims: Sequence[int],
    roots: Sequence[Any],
) -> Batch:
    """Many batching rules fail on an empty batch. One example of zeros then shows what the function returns."""
    with exact_layers() as routing:
        attempts = _Attempts(routing, roots)
        try:
            with tracing.errors_are_expected():
                return batch_of(tensors)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, RematError):
                raise
        zeros = [x.sum(dim, keepdim=True).to(x.dtype) for x, dim in zip(tensors, dims, strict=True)]
        try:
            with attempts.again("the batch is empty"):
                batch = batch_of(zeros)
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise RematError(
                "vmap: torch fails on this empty batch, and fn on the example of zeros that stands in for it. "
                "Skip the call when the batch is empty."
            ) from error
    for index in batch.mapped:
        batch.output.leaves[index] = _none_of(batch.output.leaves[index])
    return batch


def _none_of(batch: Tensor) -> Tensor:
    """The weights behind it get a gradient of zeros, as they do from torch's own empty batches."""
    empty: Tensor = _NoExamples.apply(batch)
    if functorch.current_level() or not batch.is_floating_point():  # a transform fills in zeros itself
        return empty
    weights = (leaf for leaf in map(leaf_of, all_nodes([batch])) if leaf is not None)
    return sum((weight[None][:0].sum().real.to(empty) for weight in weights), empty)
