"""Whole Jacobians and Hessians: `vmap` of a derivative over the standard basis."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from ftcheck._program.collective import unit_vectors
from ftcheck._torch import functorch
from ftcheck._transforms.batching.vmap import Randomness, check_randomness, vmap
from ftcheck._transforms.common import (
    Argnums,
    Differentiated,
    check_argnums,
    check_callable,
    checked_chunk_size,
    derivative_leaves,
    wraps,
)
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.grad import check_differentiable
from ftcheck._transforms.levels import Application, ReversePass, TangentPass
from ftcheck._util.trees import Flat

P = ParamSpec("P")


def _basis(tensors: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Rows `start` to `stop` of the identity matrix over all elements of `tensors`."""
    pieces = []
    for tensor in tensors:
        piece = torch.zeros(stop - start, tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        piece.diagonal(start).fill_(1)
        pieces.append(piece.view(stop - start, *tensor.shape))
        start, stop = start - tensor.numel(), stop - tensor.numel()
    return pieces


def _unit(like: Tensor, index: Tensor) -> Tensor:
    """A one at this flat index, if there is such an element, and zeros elsewhere."""
    return (
        (torch.arange(like.numel(), device=like.device) == index.to(like.device))
        .to(like.dtype)
        .view(like.shape)
    )


def first_example(tensor: Tensor) -> Tensor:
    """Of the innermost vmap. A rolled loop gives its batch even to results that do not depend on it."""
    if functorch.level_of(tensor) != functorch.current_level():
        return tensor
    return functorch.unwrap(tensor).select(functorch.batch_dim(tensor), 0)


def _arrange(output: Flat, inputs: Differentiated, blocks: Sequence[Sequence[Tensor]]) -> Any:
    """A tree like the output, with a tree like the arguments in place of each tensor."""
    return output.rebuild(map(inputs.arrange, blocks), derivative_leaves(output))


def _pull_rows(reverse: ReversePass, start: int, stop: int, is_last: bool, batched: bool) -> list[Tensor]:
    basis = _basis(reverse.outputs, start, stop)
    pull = lambda cotangents: reverse.pull(cotangents, retain_graph=not is_last)
    with unit_vectors("jacrev"):
        return vmap(pull)(basis) if batched else [row[None] for row in pull([vectors[0] for vectors in basis])]


@copyable
def jacrev(
    fn: Callable[P, Any], argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[P, Any]:
    """The Jacobian by reverse mode, which suits few outputs.

    Args:
        fn: A function from pytrees to a pytree of real tensors.
        argnums: Which positional argument to differentiate, or a tuple of them.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.
        chunk_size: The most rows to compute at once.

    Returns:
        A function that gives the Jacobian, or `(jacobian, aux)`. It is a pytree like the output, with a pytree
        like the differentiated arguments for each tensor. The output's dimensions come first in each block.

    >>> jacrev(torch.square)(torch.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    check_callable(fn, "jacrev")
    check_argnums(argnums, "jacrev")
    chunk_size = checked_chunk_size(chunk_size, "jacrev")
    return _jacrev(fn, argnums, has_aux, chunk_size, stops_tangents=False)


def _jacrev(
    fn: Callable[P, Any], argnums: Argnums, has_aux: bool, chunk_size: int | None, stops_tangents: bool
) -> Callable[P, Any]:
    @wraps(fn)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        inputs = Differentiated(args, argnums, "jacrev", real=True)
        call = Application(fn, args, kwargs, inputs, has_aux, "jacrev", stops_tangents)
        reverse = ReversePass(call, lambda output: check_differentiable(output, "jacrev", real=True))
        sizes = [output.numel() for output in reverse.outputs]
        total = sum(sizes)
        step = chunk_size or total or 1
        chunks = [
            _pull_rows(reverse, start, min(start + step, total), start + step >= total, chunk_size != 1)
            for start in range(0, total, step)
        ] or [[tensor.new_zeros(0, *tensor.shape) for tensor in inputs.tensors]]
        rows = [
            (torch.cat(blocks) if len(blocks) > 1 else blocks[0]).split(sizes)
            for blocks in zip(*chunks, strict=True)
        ]
        blocks = [
            [parts[i].reshape(output.shape + parts[i].shape[1:]) for parts in rows]
            for i, output in enumerate(reverse.outputs)
        ]
        result = _arrange(reverse.output, inputs, blocks)
        return (result, reverse.aux) if has_aux else result

    return jacobian


@copyable
def jacfwd(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian by forward mode, which suits few inputs.

    Args:
        fn: A function from pytrees to a pytree of real tensors.
        argnums: Which positional argument to differentiate, or a tuple of them.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.
        randomness: As for `vmap`, which maps over the columns.
        chunk_size: The most columns to compute at once. `fn` is called for each chunk.

    Returns:
        A function that gives the Jacobian, laid out as by `jacrev`, or `(jacobian, aux)`.

    >>> jacfwd(torch.square)(torch.tensor([1.0, 2.0]))
    tensor([[2., 0.],
            [0., 4.]])
    """
    check_callable(fn, "jacfwd")
    check_argnums(argnums, "jacfwd")
    check_randomness(randomness, "jacfwd")
    chunk_size = checked_chunk_size(chunk_size, "jacfwd")

    @wraps(fn)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        inputs = Differentiated(args, argnums, "jacfwd", real=True)
        if not inputs.tensors:
            raise ValueError("jacfwd: there is no tensor to differentiate")
        sizes = [tensor.numel() for tensor in inputs.tensors]

        def push(column: Tensor) -> tuple[list[Tensor], Any, Flat]:
            starts = itertools.accumulate(sizes, initial=0)
            tangents = [
                _unit(tensor, column - start) for tensor, start in zip(inputs.tensors, starts, strict=False)
            ]
            forward = TangentPass(Application(fn, args, kwargs, inputs, has_aux, "jacfwd"), tangents)
            for index, output in zip(forward.output.indices, forward.outputs, strict=True):
                if output.is_complex():
                    raise TypeError(f"jacfwd: {forward.output.path(index)} must be real, got {output.dtype}")
            return (
                forward.tangents,
                (aux := Flat(forward.aux, "aux")).rebuild(map(first_example, aux.tensors)),
                forward.output,
            )

        pushes = vmap(push, out_dims=(0, None, None), randomness=randomness, chunk_size=chunk_size)
        with unit_vectors("jacfwd"):
            columns, aux, output = pushes(torch.arange(sum(sizes), device=inputs.tensors[0].device)[:, None])
        blocks = [
            [
                part.reshape(part.shape[:-1] + tensor.shape)
                for part, tensor in zip(stacked.movedim(0, -1).split(sizes, -1), inputs.tensors, strict=True)
            ]
            for stacked in columns
        ]
        result = _arrange(output, inputs, blocks)
        return (result, aux) if has_aux else result

    return jacobian


@copyable
def hessian(
    fn: Callable[P, Any], argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[P, Any]:
    """The Hessian, as `jacfwd` over `jacrev`. It stops wherever the gradient does, as at `no_grad`.

    Args:
        fn: A function of pytrees, usually with a scalar result.
        argnums: Which positional argument to differentiate, or a tuple of them.
        has_aux: Whether `fn` returns `(output, aux)`, where `aux` is not differentiated.
        chunk_size: The most columns to compute at once.

    Returns:
        A function that gives a block of second derivatives for each pair of differentiated tensors, or
        `(hessian, aux)`.

    >>> hessian(lambda x: x.prod())(torch.tensor([1.0, 2.0]))
    tensor([[0., 1.],
            [1., 0.]])
    """
    check_callable(fn, "hessian")
    check_argnums(argnums, "hessian")
    chunk_size = checked_chunk_size(chunk_size, "hessian")
    return jacfwd(
        _jacrev(fn, argnums, has_aux, None, stops_tangents=True), argnums, has_aux, chunk_size=chunk_size
    )
