"""The two ops by which a whole graph or loop stands as one op in an outer graph, or on a tape."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ftcheck._tape.ops.opclass import declare_pure
from ftcheck._torch.ops import Op


class Callee(Protocol):
    """An op names it by its digest. Whatever holds the op must keep it alive."""

    digest: str

    def as_an_op(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each result has memory of its own, laid out as in `fake_results`."""

    def fake_results(self) -> list[Tensor]: ...


by_digest: "weakref.WeakValueDictionary[str, Callee]" = weakref.WeakValueDictionary()

_library = torch.library.Library("ftcheck", "DEF")


def _define(name: str, *tags: torch.Tag) -> Op:
    _library.define(
        f"{name}(str callee, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides, *tags]
    )
    _library.impl(name, lambda digest, inputs: by_digest[digest].as_an_op(inputs), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"ftcheck::{name}", lambda digest, _: by_digest[digest].fake_results(), lib=_library
    )
    declare_pure(op := getattr(torch.ops.ftcheck, name).default)
    return op


CALL = _define("call")
DRAW = _define("draw", torch.Tag.nondeterministic_seeded)  # for a callee that draws new random numbers
