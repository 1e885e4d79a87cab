"""The two ops by which a whole graph or loop stands as one op in an outer graph, or on a tape."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ftcheck._graph.options import Share
from ftcheck._graph.passes.nodes import newest
from ftcheck._program.meta import Meta
from ftcheck._tape.ops.opclass import declare_pure
from ftcheck._tape.scopes import current_region
from ftcheck._torch.compilers.tracing import graph_being_traced
from ftcheck._torch.dispatch import is_tracing
from ftcheck._torch.ops import Op
from ftcheck._util.refuse import REFUSE_IF


class Callee(Protocol):
    """An executable or a loop."""

    digest: str
    draws: tuple[object, ...]  # what must be equal for two of them to draw the same numbers
    can_run_twice: bool

    @property
    def op_results(self) -> Sequence[Meta]:
        """What the op promises to return."""

    @property
    def graph(self) -> Any:
        """The `Graph` to show for it."""

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each result has memory of its own, laid out as promised. The inputs may be overwritten afterwards."""

    def memory(self, share: Share) -> tuple[int, int]:
        """The bytes that it needs while it runs, and those that its last result keeps alive."""

    def keep_to(self, part: float) -> None:
        """From now on, take no more than `memory` has said for this part of its share."""


by_digest: "weakref.WeakValueDictionary[str, Callee]" = weakref.WeakValueDictionary()

_library = torch.library.Library("ftcheck", "FRAGMENT")


def _define(name: str, *tags: torch.Tag) -> Op:
    _library.define(
        f"{name}(str callee, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides, *tags]
    )
    _library.impl(name, lambda digest, inputs: by_digest[digest].as_an_op(inputs), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"ftcheck::{name}",
        lambda digest, _: [meta.empty() for meta in by_digest[digest].op_results],
        lib=_library,
    )
    op: Op = getattr(torch.ops.ftcheck, name).default
    declare_pure(op)
    return op


declare_pure(REFUSE_IF)
CALL = _define("call")
DRAW = _define("draw", torch.Tag.nondeterministic_seeded)  # for a callee that draws new random numbers


def call_as_an_op(callee: Callee, inputs: Sequence[Tensor], draws: bool = False) -> list[Tensor]:
    """The op names it by its digest, so whatever records the op is made to hold it."""
    outputs: list[Tensor] = (DRAW if draws else CALL)(callee.digest, list(inputs))
    if (region := current_region()) is not None:
        region.hold(callee)
    if is_tracing():
        newest(graph_being_traced()).meta["ftcheck_callee"] = callee
    return outputs
