"""The tape: plain data, linked from results back to operands and freed by reference counting.

Every `Value` can always be had: it is kept, or its node can run on values that can be had.
Regions and policies choose between those two and so decide cost, never correctness.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._engine.kept import Kept
from ftcheck._engine.layout import Layout
from ftcheck._engine.rng import Draw
from ftcheck._engine.settings import Settings
from ftcheck._engine.sites import Site
from ftcheck._torch.ops import Op
from ftcheck.policies import OpCall

tick = itertools.count().__next__  # one order for all threads


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """One version of one storage."""

    node: "Node | None"  # None once the value is kept for good
    index: int  # which result of the node, or ~i for the operand i that it wrote
    layout: Layout  # as the node produced it
    nbytes: int  # of the whole storage
    kept: Kept | None = None
    address: int = 0  # the id of the storage that last held it
    replayed: "weakref.ref[Any] | None" = None  # a recomputed copy, while a backward has one
    names: frozenset[str] = frozenset()
    judge: object = None  # the region whose policy was asked last
    savers: tuple[object, ...] = ()  # the regions whose policies said yes


@dataclass(slots=True, eq=False, repr=False)
class Ref:
    """An operand that an earlier node produced."""

    value: Value
    layout: Layout
    checksum: int | None

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape


Operand = Ref | Kept | Layout  # a bare layout stands for a tensor whose elements are not read

_HOLE: Any = object()
_NO_KEYWORDS: dict[str, Any] = {}
_ATOMS = {int, float, bool, type(None)}


class Arguments(NamedTuple):
    """An op's arguments, with holes where the tensors go."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fill(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        take = iter(tensors).__next__
        args = [take() if arg is _HOLE else arg.fill(take) if type(arg) is _Holes else arg for arg in self.args]
        if not self.kwargs:
            return args, self.kwargs
        fill = lambda arg: take() if arg is _HOLE else arg.fill(take) if type(arg) is _Holes else arg
        return args, {name: fill(arg) for name, arg in self.kwargs.items()}


class _Holes(list[Any]):
    """A list argument that holds tensors."""

    def fill(self, take: Callable[[], Any]) -> list[Any]:
        return [take() if each is _HOLE else each for each in self]


def _punch(arg: Any, tensors: list[Tensor]) -> Any:
    if isinstance(arg, Tensor):
        tensors.append(arg)
        return _HOLE
    if type(arg) is list and arg and type(arg[0]) is not int:
        return _Holes([_punch(each, tensors) for each in arg])
    return arg


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, list[Tensor]]:
    tensors: list[Tensor] = []
    holes = []
    for arg in args:
        if type(arg) is Tensor:
            tensors.append(arg)
            holes.append(_HOLE)
        else:
            holes.append(arg if type(arg) in _ATOMS else _punch(arg, tensors))
    named = {name: _punch(arg, tensors) for name, arg in kwargs.items()} if kwargs else _NO_KEYWORDS
    return tuple.__new__(Arguments, (tuple(holes), named)), tensors


def results_of(output: Any) -> list[Tensor | None]:
    """The tensors that an op returned, with None in the place of anything else."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, (list, tuple)):
        results: list[Tensor | None] = []
        for each in output:
            results += (each,) if type(each) is Tensor else results_of(each)
        return results
    return [None]


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One call of a replayable op."""

    op: Op
    call: Callable[..., Any]
    arguments: Arguments
    operands: list[Operand]
    written: tuple[int, ...]  # positions in `operands`
    results: tuple[Layout, ...]
    order: int
    settings: Settings
    draw: Draw | None
    site: Site


def describe_call(node: Node, names: frozenset[str], batch_size: int | None) -> OpCall:
    """A node as a policy sees it."""
    return OpCall(
        node.op,
        tuple([layout.shape for layout in node.results]),
        sum([layout.nbytes for layout in node.results]),
        names,
        lambda: node.arguments.fill(operand.shape for operand in node.operands),
        batch_size,
    )
