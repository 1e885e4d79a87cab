"""A nest is the transforms that lead from a function to one of its derivatives, innermost first.

`vmap(grad(f))` calls f's program with the nest `(Forward, Batched)`, and then with `(Transposed, Batched)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Generic, NamedTuple, TypeVar

from ftcheck._program.meta import Meta
from ftcheck._program.program import GradLevel, Mask, Program, VmapLevel
from ftcheck._torch import functorch
from ftcheck._util.state import Precision

S = TypeVar("S")


class Batched(NamedTuple):
    """`vmap`. A result that is the same for all examples is left without the batch, unless it is `forced`."""

    mask: Mask
    size: int
    randomness: str
    is_new: bool = False  # it began after the forward pass, as jacrev's does
    forced: Mask | bool = False

    def forces(self, index: int) -> bool:
        return self.forced if isinstance(self.forced, bool) else self.forced[index]


class Tangent(NamedTuple):
    """`jvp`."""

    mask: Mask


class Forward(NamedTuple):
    """The function itself, with the inputs in `mask` requiring gradients."""

    mask: Mask
    by_autograd: bool  # and not by a level of torch.func
    stops_tangents: bool = False


class Transposed(NamedTuple):
    """`vjp`. A `joint` one gives the results too, before the gradients."""

    mask: Mask
    by_autograd: bool
    used: Mask
    precision: Precision  # of the backward pass
    stops_tangents: bool = False
    joint: bool = False

    @property
    def forward(self) -> Forward:
        return Forward(self.mask, self.by_autograd, self.stops_tangents)


Transform = Batched | Tangent | Forward | Transposed
Nest = tuple[Transform, ...]


def has(nest: Sequence[Transform], *kinds: type) -> bool:
    return any([type(transform) in kinds for transform in nest])  # noqa: C419


def is_outside_torch_func(nest: Sequence[Transform]) -> bool:
    return all(isinstance(transform, Forward | Transposed) and transform.by_autograd for transform in nest)


def derivative_name(nest: Sequence[Transform], name: str) -> str:
    """As the user would have written it."""
    for transform in nest:
        if word := {Batched: "vmap", Tangent: "jvp", Transposed: "vjp"}.get(type(transform)):
            name = f"{word}({name})"
    return name


def derived_metas(
    nest: Nest,
    inputs: Sequence[Meta],
    results: Sequence[Meta | None],
    reached: Callable[[Transposed], Mask] = lambda backward: backward.mask,
) -> list[Meta | None]:
    """The results of a derivative, each with every batch, from the inputs and results of the function.

    `reached` says which inputs of the function itself a backward pass may give a gradient.
    """
    inputs, results = list(inputs), list(results)
    for at, transform in enumerate(nest):
        if type(transform) is Batched:
            pairs = zip(inputs, transform.mask, strict=True)
            inputs = [meta.stacked(transform.size) if is_mapped else meta for meta, is_mapped in pairs]
            results = [meta and meta.stacked(transform.size) for meta in results]
        elif type(transform) is Tangent:
            inputs += list(compress(inputs, transform.mask))
            results += [meta if meta and meta.is_inexact else None for meta in results]
        elif type(transform) is Transposed:
            mask = transform.mask if has(nest[:at], Tangent, Transposed) else reached(transform)
            gradients = [meta if is_reached else None for meta, is_reached in zip(inputs, mask, strict=True)]
            inputs += filter(None, compress(results, transform.used))
            results = list(compress(gradients, transform.mask))
    return results


@dataclass(frozen=True, slots=True, eq=False)
class Nested(Program, Generic[S]):
    """A program whose rules only add to a nest. A subclass says how its `source` runs under a whole nest."""

    source: S
    nest: Nest = ()
    exited: int | None = None  # the level of the newest backward pass

    def then(self, transform: Transform) -> "Nested[S]":
        return type(self)(self.source, (*self.nest, transform), self.exited)

    def batched(self, level: VmapLevel, forced: bool = False) -> Program:
        # A vmap that began after the forward pass must repeat its random numbers for each example.
        is_new = self.exited is not None and level.level >= self.exited
        return self.then(
            Batched(level.mask, level.size, "same" if is_new else level.randomness, is_new, forced)
        )

    def tangent(self, mask: Mask) -> Program:
        return self.then(Tangent(mask))

    def forward(self, level: GradLevel) -> Program:
        return self.then(Forward(level.mask, level.level == 0, level.stops_tangents))

    def transposed(self, level: GradLevel, used: Mask) -> "Nested[S]":
        by_autograd = level.level == functorch.current_level() == 0
        transform = Transposed(level.mask, by_autograd, used, Precision.now(), level.stops_tangents)
        return type(self)(self.source, (*self.nest, transform), level.level)

    @property
    def keeps_residuals(self) -> bool:
        return not has(self.nest, Forward, Transposed)

    @property
    def is_backward(self) -> bool:
        return self.exited is not None

    def essential_nest(self, depends_on_tracking: bool) -> Nest:
        """Without the later forward passes, which change no value unless they change draws or tangents."""
        nest: list[Transform] = []
        for transform in self.nest:
            is_idle = type(transform) is Forward and not (depends_on_tracking or transform.stops_tangents)
            if not (is_idle and has(nest, Forward, Transposed)):
                nest.append(transform)
        return tuple(nest)
