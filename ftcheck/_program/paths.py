"""A program is one autograd node, which hides any path from one of its results to another.

The inputs' gradients are right even so. But whoever looks at the gradient of the earlier result would miss the
part that comes through the later one, so that is refused. The later result gets an edge to the earlier, along
which it sends a marker of zeros. If the engine keeps the gradient that arrives there, someone has asked for it.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ftcheck._program.program import Results
from ftcheck._torch import functorch
from ftcheck._torch.autograd import (
    after_backward,
    graph_task_id,
    in_dual_level,
    observers_of,
    set_forward_grad_enabled,
)
from ftcheck._torch.dispatch import WithoutModes, no_torch_function
from ftcheck._torch.functorch import SingleLevelFunction, single_level_functions
from ftcheck._torch.tensors import is_view
from ftcheck._util.sites import Site, user_site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError


class _Earlier:
    """A result from which another is computed."""

    def __init__(self, result: Any, site: Site) -> None:
        self.shape, self.dtype, self._device = result.shape, result.dtype, result.device
        self._site, self._slot = site, result.output_nr
        self._markers: dict[int, Tensor] = {}  # by the backward pass that has sent one
        self._is_observed = observers_of(result, but=result.register_hook(self._on_gradient).id)
        result.grad_fn.register_prehook(self._before_its_node)

    def marker(self) -> Tensor | None:
        """None if this backward pass has sent one already."""
        if self._is_observed():
            self._refuse("a hook or retain_grad on")
        if (task := graph_task_id()) in self._markers:
            return None
        with WithoutModes():
            self._markers[task] = torch.zeros((), dtype=self.dtype, device=self._device).expand(self.shape)
        after_backward(lambda: self._markers.__delitem__(task))
        return self._markers[task]

    def _on_gradient(self, gradient: Tensor | None) -> None:
        if graph_task_id() in self._markers and gradient is not None:
            kept = weakref.ref(gradient)
            after_backward(lambda: None if kept() is None else self._refuse("the gradient for"))

    def _before_its_node(self, cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        """The node gets another tensor, or none for a bare marker, so only the engine can keep this one."""
        if (gradient := cotangents[self._slot]) is None or graph_task_id() not in self._markers:
            return None
        with no_torch_function():  # a view would keep its base alive
            is_bare = not (torch.is_grad_enabled() or in_dual_level() or functorch.is_legacy_batched(gradient))
            copy = Tensor.detach if is_bare else Tensor.clone
            own = None if gradient is self._markers[graph_task_id()] else copy(gradient)
        return *cotangents[: self._slot], own, *cotangents[self._slot + 1 :]

    def _refuse(self, observer: str) -> NoReturn:
        raise RematError(
            f"{observer} the {describe(self)} that the call at {self._site} returns would miss the part that "
            "comes through a later result of that call, since autograd sees a jitted call, a rolled scan or "
            "from_autograd as one node. Compute the later result outside the call."
        )


class _Later(SingleLevelFunction):  # type: ignore[misc]
    """The identity on some results, with edges to those that they are computed from."""

    @staticmethod
    def forward(ctx: Any, earlier: list[tuple[_Earlier, list[int]]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.earlier = earlier
        ctx.set_materialize_grads(False)
        return tuple(map(_renewed, tensors[len(earlier) :]))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        is_reached = lambda later: any(cotangents[i] is not None for i in later)
        return (
            None,
            *(watched.marker() if is_reached(later) else None for watched, later in ctx.earlier),
            *cotangents,
        )


def _renewed(result: Tensor) -> Tensor:
    """Another tensor for this level to give a node to. A view stays a view, which must not be written to."""
    level = functorch.level_of(result)
    own = result.detach() if level < 0 else functorch.wrap_tracking(functorch.unwrap(result), level)
    if not is_view(result):
        return own
    with torch.enable_grad(), set_forward_grad_enabled(True):  # for the levels below
        return own.view_as(own)


def with_paths(results: Results, paths: Sequence[tuple[int, int]]) -> Results:
    """Each round links the results whose earlier ones are all in their final form."""
    site, watched, sources = user_site(), dict[int, _Earlier](), dict[int, set[int]]()
    for i, j in paths:
        if all(tensor is not None and tensor.grad_fn is not None for tensor in (results[i], results[j])):
            sources.setdefault(j, set()).add(i)
    while ready := [j for j, earlier in sources.items() if earlier.isdisjoint(sources)]:
        needed = sorted(set[int]().union(*(sources[j] for j in ready)))
        watched |= {i: _Earlier(results[i], site) for i in needed if i not in watched}
        earlier = [(watched[i], [at for at, j in enumerate(ready) if i in sources[j]]) for i in needed]
        with single_level_functions():
            linked = _Later.apply(earlier, *(results[i] for i in (*needed, *ready)))
        for j, result in zip(ready, linked, strict=True):
            results[j] = result
            del sources[j]
    return results
