"""Collectives as linear programs.

A value is *replicated* if all ranks hold it and each holds its whole cotangent. It is *local* if each rank
has its own, with its own cotangent. Outside `shard_map` a value is replicated or a shard, and inside it is
local.

| kind         | from, to          | sends by       | adjoint      |
|--------------|-------------------|----------------|--------------|
| enter        | replicated, local |                | leave        |
| leave        | local, replicated | all_reduce     | enter        |
| shard        | a shard, local    |                | shard        |
| psum         | local, local      | all_reduce     | psum         |
| all_gather   | local, local      | all_gather     | psum_scatter |
| psum_scatter | local, local      | reduce_scatter | all_gather   |

So a gradient that is taken inside is that of the sum over all ranks of what each returns.
"""

import itertools
import os
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._program.linear import Diagonal, LinearMap
from ftcheck._program.program import GradLevel, Mask, Outcome, Program, Residuals, VmapLevel
from ftcheck._program.send import SEND
from ftcheck._torch import functorch
from ftcheck._torch.compilers.tracing import graph_being_traced
from ftcheck._torch.dispatch import is_tracing
from ftcheck._util.ranks import channel_of
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

_PAIRS = {"enter": "leave", "shard": "shard", "psum": "psum", "all_gather": "psum_scatter"}
_ADJOINTS = _PAIRS | {adjoint: kind for kind, adjoint in _PAIRS.items()}
_SILENT = "enter", "shard"

over_a_basis = ContextVar("over_a_basis", default="")  # the transform that is mapping over unit vectors, if any


@dataclass(frozen=True)
class _Along(LinearMap):
    """One tensor's part in a collective. `dim` counts from the end, so that a batch does not move it."""

    kind: str
    dim: int

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor

    def transposed(self, level: GradLevel) -> LinearMap:
        return _Along(_ADJOINTS[self.kind], self.dim)

    def batched(self, level: VmapLevel) -> LinearMap:
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Collective(Diagonal):
    """All its tensors travel together. The ranks know a call by its `tag`, which a replay keeps."""

    group: str = ""
    tag: str = ""
    refusal: str = ""  # why it must not be transposed
    gives_rows: bool = False  # it is the gate of a sharded result

    @property
    def kind(self) -> str | None:
        return next((term[1].kind for term in self.terms if term is not None), None)  # type: ignore[attr-defined]

    @property
    def needs_every_cotangent(self) -> bool:
        """Each rank may use other parts of what all have been given."""
        return self.kind in ("enter", "all_gather")

    def aliased_results(self) -> Sequence[int]:
        return range(len(self.terms)) if self.kind in _SILENT else ()

    @property
    def summed_groups(self) -> Container[str]:
        return [self.group] if self.kind == "leave" else ()

    def batched(self, level: VmapLevel) -> Program:
        if self.gives_rows and over_a_basis.get() == "jacrev":
            raise mixes_rows("jacrev", "a sharded result")
        return Diagonal.batched(self, level)

    def transposed(self, level: GradLevel, used: Mask) -> Program:
        if self.refusal:
            raise RematError(self.refusal)
        adjoint: Any = Diagonal.transposed(self, level, used)
        return replace(adjoint, tag=f"the adjoint of {self.tag}")  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Tensor], residuals: Residuals) -> Outcome:
        terms = [term for term in self.terms if term is not None]
        tensors = [inputs[at].detach().to_dense() for at, _ in terms]
        if tensors and self.kind not in _SILENT:
            tensors = SEND(tensors, self.kind, [along.dim for _, along in terms], self.group, self.tag)  # type: ignore[attr-defined]
        results = iter(tensors)
        return Outcome([term and next(results) for term in self.terms], self.unbatched)


@contextmanager
def unit_vectors(transform: str) -> Iterator[None]:
    token = over_a_basis.set(transform)
    try:
        yield
    finally:
        over_a_basis.reset(token)


def mixes_rows(transform: str, what: str) -> RematError:
    return RematError(
        f"{transform} through {what} of shard_map would add up the ranks' own unit vectors. Use all_gather or "
        'a "replicated" argument, so that all ranks have the same ones.'
    )


def collective(kind: str, tensors: Sequence[Tensor], group: str, dim: int = 0, **options: Any) -> list[Tensor]:
    """Under the active transforms."""
    terms = [(i, _Along(kind, dim if dim < 0 else dim - tensor.dim())) for i, tensor in enumerate(tensors)]
    return call(Collective(terms, (), group, new_tag(group), **options), tensors) if terms else []  # type: ignore[return-value]


def compare(sketches: Sequence[Tensor], group: str, are_shards: bool = False, what: str = "") -> None:
    """Raise, now or when the graph runs, if the ranks' tensors differ, or if they do not and `are_shards`."""
    with functorch.down_to(0):
        given = [*sketches, torch.zeros(3, device="cpu")]  # an op needs a tensor to be dispatched by
        SEND(given, "compare", [int(are_shards)] * len(sketches), group, what + new_tag(group))


def new_tag(group: str) -> str:
    """The ranks compare its first line. A graph runs many times, so there the line of source must agree too."""
    (channel := channel_of(group)).expect()
    site = user_site()
    where = f" at {os.path.basename(site.file)}:{site.line}"
    if is_tracing():
        numbers = vars(graph_being_traced()).setdefault("ftcheck_collectives", itertools.count(1))
        return f"call {next(numbers)} of a graph{where}\n"
    channel.count += 1
    return f"call {channel.count}\n{where}"
