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

from ftcheck._tape.memory.checksums import Checksum
from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.memory.layout import Layout
from ftcheck._tape.ops.rng import Draw
from ftcheck._tape.ops.settings import KernelSettings
from ftcheck._torch.ops import Op
from ftcheck._util.opcall import OpCall
from ftcheck._util.sites import Site

tick = itertools.count().__next__  # one order for all threads


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """One version of one storage. Only its own methods move it between its three states.

    | state         | `node` | `kept` | the backward pass  | next, by                                |
    |---------------|--------|--------|--------------------|-----------------------------------------|
    | recomputed    | set    | None   | runs `node` again  | kept, by `keep`                         |
    | kept          | set    | set    | reads `kept`       | recomputed, by `drop`; `keep_for_good`  |
    | kept for good | None   | set    | reads `kept`       | none                                    |
    """

    node: "Node | None"
    index: int  # which result of the node, or ~i for the operand i that it wrote
    layout: Layout  # as the node produced it
    nbytes: int  # of the whole storage
    address: int = 0  # the id of the storage that last held it
    replayed: "weakref.ref[Any] | None" = None  # a recomputed copy, while a backward has one
    names: frozenset[str] = frozenset()
    asked: object = None  # the region whose policy was asked about it last
    chosen_by: tuple[object, ...] = ()  # the regions whose policies said yes
    kept: Kept | None = None

    def keep(self, region: object, kept: Kept) -> None:
        """The policy of `region` has chosen it."""
        self.kept = kept
        if region not in self.chosen_by:
            self.chosen_by += (region,)

    def drop(self, region: object = None) -> None:
        """Recompute it after all. If `region` is given, its policy has taken its choice back."""
        if self.node is not None:
            self.kept, self.chosen_by = None, tuple(other for other in self.chosen_by if other is not region)

    def keep_for_good(self) -> None:
        """Free the tape behind it."""
        assert self.kept is not None
        self.node = None


@dataclass(slots=True, eq=False, repr=False)
class Ref:
    """An operand that an earlier node produced."""

    value: Value
    layout: Layout
    crc: int | None

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape


Operand = Ref | Kept | Layout  # a bare layout stands for a tensor whose elements are not read

_HOLE: Any = object()
_NO_KEYWORDS: dict[str, Any] = {}  # shared, to keep a long tape small


class OpArguments(NamedTuple):
    """An op's arguments, with holes where the tensors go."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fill(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        take = iter(tensors).__next__
        args = [take() if arg is _HOLE else _fill(arg, take) for arg in self.args]
        return args, self.kwargs and {name: _fill(arg, take) for name, arg in self.kwargs.items()}


class _Holes(list[Any]):
    """A list argument that holds tensors."""


def _fill(arg: Any, take: Callable[[], Any]) -> Any:
    return take() if arg is _HOLE else [_fill(part, take) for part in arg] if type(arg) is _Holes else arg


def _punch(arg: Any, tensors: list[Tensor]) -> Any:
    if isinstance(arg, Tensor):
        tensors.append(arg)
        return _HOLE
    if type(arg) is list and arg and type(arg[0]) is not int:
        return _Holes([_punch(part, tensors) for part in arg])
    return arg


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[OpArguments, list[Tensor]]:
    tensors: list[Tensor] = []
    holes = tuple(map(_punch, args, itertools.repeat(tensors)))
    named = {name: _punch(arg, tensors) for name, arg in kwargs.items()} if kwargs else _NO_KEYWORDS
    return OpArguments(holes, named), tensors


def results_of(output: Any) -> list[Tensor | None]:
    """The tensors that an op returned, with None in the place of anything else."""
    if isinstance(output, Tensor):
        return [output]
    return [one for part in output for one in results_of(part)] if isinstance(output, list | tuple) else [None]


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One call of a replayable op."""

    op: Op
    call: Callable[..., Any]
    arguments: OpArguments
    operands: list[Operand]
    written: tuple[int, ...]  # positions in `operands`
    results: tuple[Layout, ...]
    order: int
    settings: KernelSettings
    draw: Draw | None
    site: Site
    checksum: Checksum | None = None  # of a lookup's result, in place of one of its whole table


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
