"""A program's backward pass recomputes from its inputs, so it must notice a write that autograd cannot see."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ftcheck._tape.memory.checksums import Checksum, needs_a_checksum, raise_overwritten
from ftcheck._tape.memory.layout import layout_of
from ftcheck._torch import functorch
from ftcheck._torch.dispatch import Bare, is_tracing, no_torch_function
from ftcheck._torch.tensors import kind_of, version
from ftcheck._util.sites import Site, user_site
from ftcheck._util.sizes import describe


class _WatchedInput:
    """It keeps neither the tensor nor its memory alive, which a region around the call may drop."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(storage := tensor.untyped_storage())
        self._layout, self._nbytes = layout_of(tensor, kind_of(tensor)), storage.nbytes()
        self._version, self._checksum = version(tensor), Checksum(tensor)

    def check(self, site: Site) -> None:
        if (tensor := self._tensor()) is None and (storage := self._storage()) is not None:
            with Bare():
                tensor = self._layout.on(storage) if storage.nbytes() == self._nbytes else None
        elif tensor is not None and (version(tensor) != self._version or not tensor.untyped_storage().nbytes()):
            return  # autograd checks this itself, unless a hook has taken a copy
        if tensor is not None and not self._checksum.matches(tensor):
            raise_overwritten(f"a {describe(self._layout)} that the call at {site} reads")


def watch_inputs(inputs: Iterable[tuple[Tensor, bool]], results: Iterable[Tensor | None]) -> None:
    """Each input comes with whether plain autograd would have saved it."""
    with no_torch_function():
        found = [(functorch.data_of(tensor), is_saved) for tensor, is_saved in inputs]
        at_risk = [data for data, is_saved in found if needs_a_checksum(data, is_saved)]
        if not at_risk or is_tracing():
            return
        nodes: set[Any] = {layer.grad_fn for x in results if x is not None for layer in functorch.layers(x)}
        if not (nodes := nodes - {None}):
            return
        watched = [_WatchedInput(data) for data in at_risk if (kind := kind_of(data)).dense and kind.versioned]
    site = user_site()

    def check(_: object) -> None:
        with no_torch_function():
            for watched_input in watched:
                watched_input.check(site)

    for node in nodes:
        node.register_prehook(check)
