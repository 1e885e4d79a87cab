"""The transforms that lead from a function of tensors to one of its derivatives, innermost first in a nest.

Derivatives are traced from the Python. A graph has lost the custom backwards, hooks and `no_grad` they need.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ftcheck._program.program import Batch, Mask, Results, Reverse, merged
from ftcheck._rules.routing import exact_layers
from ftcheck._torch import functorch
from ftcheck._transforms import levels
from ftcheck._transforms.batching.vmap import vmap
from ftcheck._transforms.common import Differentiated
from ftcheck._util.state import Precision

Function = Callable[[Sequence[Tensor]], Results]


@dataclass
class Notes:
    """What the transforms learn as they run."""

    unbatched: list[frozenset[int]] = field(default_factory=list)  # the results without each batch
    constant: list[int] | None = None  # the results that the first forward pass does not track
    end_forward: Callable[[], None] = lambda: None


def _call(
    body: Callable[[list[Tensor]], Any], chosen: list[Tensor], stops_tangents: bool = False
) -> levels.Call:
    return levels.Call(body, (chosen,), {}, Differentiated((chosen,), 0, "jit"), True, "jit", stops_tangents)


class Batched(NamedTuple):
    """`vmap`. A result that is the same for all examples is left without the batch."""

    mask: Mask
    size: int
    randomness: Any
    maps_all: bool = False  # even the results that are the same for all examples
    is_new: bool = False  # it began after the forward pass, as jacrev's does

    @classmethod
    def of(cls, batch: Batch, exited: int | None) -> "Batched":
        """`exited` is the level of the newest backward pass in the nest so far."""
        is_new = exited is not None and batch.level >= exited
        return cls(batch.mask, batch.size, "same" if is_new else batch.randomness, is_new=is_new)

    def run(self, fn: Function, notes: Notes, is_differentiated: bool, inputs: Sequence[Tensor]) -> Results:
        results: Results = []
        mapped: list[int] = []

        def body(index: Tensor, chosen: list[Tensor]) -> list[Any]:
            results.extend(fn(merged(inputs, self.mask, chosen)))
            level = functorch.current_level()
            mapped.extend(
                i
                for i, each in enumerate(results)
                if each is not None and (self.maps_all or functorch.level_of(each) == level)
            )
            return [index, *(results[i] for i in mapped)]

        index = torch.empty(self.size, device="cpu")  # in case no input has the batch
        _, *stacked = vmap(body, randomness=self.randomness)(index, list(compress(inputs, self.mask)))
        notes.unbatched.append(frozenset(range(len(results))).difference(mapped))
        by_index = dict(zip(mapped, stacked, strict=True))
        return [by_index.get(i, each) for i, each in enumerate(results)]


class Tangent(NamedTuple):
    """`jvp`."""

    mask: Mask

    def run(self, fn: Function, notes: Notes, is_differentiated: bool, inputs: Sequence[Tensor]) -> Results:
        primals, moving = inputs[: len(self.mask)], list[int]()

        def body(chosen: list[Tensor]) -> tuple[list[Any], Results]:
            results = fn(merged(primals, self.mask, chosen))
            has_tangent = lambda each: each is not None and forward_ad.unpack_dual(each).tangent is not None
            moving.extend(i for i, each in enumerate(results) if has_tangent(each))
            return [*(results[i] for i in moving), chosen[0]], results

        forward = levels.Forward(_call(body, list(compress(primals, self.mask))), inputs[len(self.mask) :])
        tangents = dict(zip(moving, forward.tangents, strict=False))
        return [*forward.aux, *map(tangents.get, range(len(forward.aux)))]


class _Pass:
    """A forward pass in reverse mode. Plain autograd takes code that torch.func refuses."""

    def __init__(
        self, fn: Function, inputs: Sequence[Tensor], transform: "Forward | Transposed", used: Mask
    ) -> None:
        mask = transform.mask
        self._reverse, self._chosen, self._live = None, list[Tensor](), dict[int, Tensor]()

        def body(chosen: list[Tensor]) -> tuple[list[Any], Results]:
            self._chosen.extend(chosen)
            results = fn(merged(inputs, mask, chosen))
            self.constant = [i for i, each in enumerate(results) if each is not None and not each.requires_grad]
            pairs = enumerate(compress(results, used))
            self._live.update({i: each for i, each in pairs if each is not None and each.requires_grad})
            return [*self._live.values()] or chosen[:1], results

        chosen = list(compress(inputs, mask))
        with torch.enable_grad():
            if transform.is_plain:
                with exact_layers():
                    _, self.results = body(
                        [x if x.requires_grad else x.detach().requires_grad_() for x in chosen]
                    )
            else:
                self._reverse = levels.Reverse(
                    _call(body, chosen, transform.stops_tangents), lambda _: None, is_grad=True
                )
                self.results = self._reverse.aux

    def pull(self, cotangents: Sequence[Tensor], create_graph: bool) -> Results:
        given = [cotangents[i] for i in self._live]
        if not given:
            return [None] * len(self._chosen)
        if self._reverse is None:
            outputs = list(self._live.values())
            return list(
                torch.autograd.grad(outputs, self._chosen, given, create_graph=create_graph, allow_unused=True)
            )
        # torch.func gives zeros where autograd gives nothing, and those could turn into NaN further on.
        reached: set[int] = set()
        for i, each in enumerate(self._chosen):
            each.register_hook(lambda gradient, i=i: None if gradient is None else reached.add(i))
        gradients = self._reverse.pull(given, retain_graph=create_graph, create_graph=create_graph)
        return [each if i in reached else None for i, each in enumerate(gradients)]


class Forward(NamedTuple):
    """The function itself, with the inputs in `mask` requiring gradients."""

    mask: Mask
    is_plain: bool
    stops_tangents: bool = False

    @classmethod
    def of(cls, reverse: Reverse) -> "Forward":
        return cls(reverse.mask, reverse.level == 0, reverse.stops_tangents)

    def run(self, fn: Function, notes: Notes, is_differentiated: bool, inputs: Sequence[Tensor]) -> Results:
        forward = _Pass(fn, inputs, self, ())
        notes.constant = forward.constant if notes.constant is None else notes.constant
        return list(forward.results)


class Transposed(NamedTuple):
    """`vjp`. A `joint` one gives the results too, before the gradients."""

    mask: Mask
    is_plain: bool
    used: Mask
    precision: Precision  # of the backward pass
    stops_tangents: bool = False
    joint: bool = False

    @classmethod
    def of(cls, reverse: Reverse, used: Mask) -> "Transposed":
        is_plain = reverse.level == functorch.current_level() == 0
        return cls(reverse.mask, is_plain, used, Precision.now(), reverse.stops_tangents)

    def run(
        self,
        fn: Function,
        notes: Notes,
        is_differentiated: bool,
        inputs: Sequence[Tensor],
        vmaps: Sequence[Batched] = (),
    ) -> Results:
        """`vmaps` map over the cotangents alone."""
        forward = _Pass(fn, inputs[: len(self.mask)], self, self.used)
        results = list(forward.results) if self.joint else []
        notes.end_forward()
        pull: Function = lambda inputs: results + forward.pull(inputs[len(self.mask) :], is_differentiated)
        with self.precision.restored(), torch.enable_grad() if is_differentiated else nullcontext():
            return derived(pull, vmaps, notes)(inputs)


Transform = Batched | Tangent | Forward | Transposed


def _vmaps_of_the_pullback(nest: Sequence[Transform], at: int) -> list[Any]:
    """Those after a backward pass that its forward pass never saw. Under them it would draw other masks."""
    if type(backward := nest[at]) is not Transposed:
        return []
    is_outside = lambda x: type(x) is Batched and x.is_new and not any(x.mask[: len(backward.mask)])
    return list(takewhile(is_outside, nest[at + 1 :]))


def derived(fn: Function, nest: Sequence[Transform], notes: Notes) -> Function:
    at = 0
    while at < len(nest):
        is_differentiated = any(type(later) in (Tangent, Transposed) for later in nest[at + 1 :])
        fn = partial(nest[at].run, fn, notes, is_differentiated)
        if vmaps := _vmaps_of_the_pullback(nest, at):
            fn = partial(fn, vmaps=vmaps)
        at += 1 + len(vmaps)
    return fn


def repeats_under_a_new_vmap(nest: Sequence[Transform]) -> bool:
    """Whether the function is called again under a vmap that its first call was not under."""
    new = sum(type(transform) is Batched and transform.is_new for transform in nest)
    return new > sum(len(_vmaps_of_the_pullback(nest, at)) for at in range(len(nest)))


def is_plain_nest(nest: Sequence[Transform]) -> bool:
    """Whether the function runs outside torch.func."""
    return all(isinstance(each, Forward | Transposed) and each.is_plain for each in nest)


def name_of(nest: Sequence[Transform], name: str) -> str:
    """As the user would have written the nest."""
    for transform in nest:
        if word := {Batched: "vmap", Tangent: "jvp", Transposed: "vjp"}.get(type(transform)):
            name = f"{word}({name})"
    return name
