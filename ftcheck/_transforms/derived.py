"""Apply a nest to a Python function of tensors, with the real transforms."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ftcheck._program.nests import Batched, Forward, Nest, Tangent, Transform, Transposed, has
from ftcheck._program.program import Mask, Outcome, Results, merged
from ftcheck._rules.routing import exact_layers
from ftcheck._torch import functorch
from ftcheck._transforms import levels
from ftcheck._transforms.batching.vmap import vmap
from ftcheck._transforms.common import Differentiated

Function = Callable[[Sequence[Tensor]], Results]


@dataclass
class _Findings:
    """What the transforms learn as they run, for the `Outcome`."""

    end_forward: Callable[[], None]
    unbatched: list[frozenset[int]] = field(default_factory=list)
    constant: list[int] | None = None


def derived(
    fn: Function, nest: Nest, inputs: Sequence[Tensor], end_forward: Callable[[], None] = lambda: None
) -> Outcome:
    """Call that derivative of `fn`. `end_forward` is called just before each backward pass."""
    findings = _Findings(end_forward)
    results = _apply(fn, nest, findings)(inputs)
    return Outcome(results, findings.unbatched, findings.constant or ())


def _apply(fn: Function, nest: Sequence[Transform], findings: _Findings) -> Function:
    rest = list(nest)
    while rest:
        match transform := rest.pop(0):
            case Batched():
                fn = partial(_batched, fn, transform, findings)
            case Tangent():
                fn = partial(_tangent, fn, transform)
            case Forward():
                fn = partial(_forward, fn, transform, findings)
            case Transposed():
                vmaps = _vmaps_of_the_pullback(transform, rest)
                fn = partial(_transposed, fn, transform, vmaps, has(rest, Tangent, Transposed), findings)
                del rest[: len(vmaps)]
    return fn


def _call(
    body: Callable[[list[Tensor]], Any], chosen: list[Tensor], stops_tangents: bool = False
) -> levels.Application:
    return levels.Application(
        body, (chosen,), {}, Differentiated((chosen,), 0, "jit"), True, "jit", stops_tangents
    )


def _batched(fn: Function, transform: Batched, findings: _Findings, inputs: Sequence[Tensor]) -> Results:
    results: Results = []
    mapped: list[int] = []

    def body(index: Tensor, chosen: list[Tensor]) -> list[Any]:
        results.extend(fn(merged(inputs, transform.mask, chosen)))
        level = functorch.current_level()
        mapped.extend(
            i
            for i, result in enumerate(results)
            if result is not None and (transform.forces(i) or functorch.level_of(result) == level)
        )
        return [index, *(results[i] for i in mapped)]

    index = torch.empty(transform.size, device="cpu")  # in case no input has the batch
    randomness: Any = transform.randomness
    _, *stacked = vmap(body, randomness=randomness)(index, list(compress(inputs, transform.mask)))
    findings.unbatched.append(frozenset(range(len(results))).difference(mapped))
    by_index = dict(zip(mapped, stacked, strict=True))
    return [by_index.get(i, result) for i, result in enumerate(results)]


def _tangent(fn: Function, transform: Tangent, inputs: Sequence[Tensor]) -> Results:
    mask = transform.mask
    primals, moving = inputs[: len(mask)], list[int]()

    def body(chosen: list[Tensor]) -> tuple[list[Any], Results]:
        results = fn(merged(primals, mask, chosen))
        has_tangent = lambda result: result is not None and forward_ad.unpack_dual(result).tangent is not None
        moving.extend(i for i, result in enumerate(results) if has_tangent(result))
        return [*(results[i] for i in moving), chosen[0]], results

    forward = levels.TangentPass(_call(body, list(compress(primals, mask))), inputs[len(mask) :])
    tangents = dict(zip(moving, forward.tangents, strict=False))
    return [*forward.aux, *map(tangents.get, range(len(forward.aux)))]


def _forward(fn: Function, transform: Forward, findings: _Findings, inputs: Sequence[Tensor]) -> Results:
    forward = _ForwardPass(fn, inputs, transform, ())
    findings.constant = forward.constant if findings.constant is None else findings.constant
    return list(forward.results)


def _transposed(
    fn: Function,
    transform: Transposed,
    vmaps: Sequence[Batched],
    is_differentiated: bool,
    findings: _Findings,
    inputs: Sequence[Tensor],
) -> Results:
    """`vmaps` map over the cotangents alone."""
    count = len(transform.mask)
    forward = _ForwardPass(fn, inputs[:count], transform.forward, transform.used, is_mapped_later=bool(vmaps))
    results = list(forward.results) if transform.joint else []
    findings.end_forward()
    pull: Function = lambda inputs: results + forward.pull(inputs[count:], is_differentiated)
    with transform.precision.restored(), torch.enable_grad() if is_differentiated else nullcontext():
        return _apply(pull, vmaps, findings)(inputs)


class _ForwardPass:
    """A forward pass in reverse mode. Plain autograd takes code that torch.func refuses."""

    def __init__(
        self,
        fn: Function,
        inputs: Sequence[Tensor],
        transform: Forward,
        used: Mask,
        is_mapped_later: bool = False,
    ) -> None:
        mask = transform.mask
        self._reverse, self._chosen, self._live = None, list[Tensor](), dict[int, Tensor]()

        def body(chosen: list[Tensor]) -> tuple[list[Any], Results]:
            self._chosen.extend(chosen)
            results = fn(merged(inputs, mask, chosen))
            self.constant = [
                i for i, result in enumerate(results) if result is not None and not result.requires_grad
            ]
            pairs = enumerate(compress(results, used))
            self._live.update({i: tensor for i, tensor in pairs if tensor is not None and tensor.requires_grad})
            return [*self._live.values()] or chosen[:1], results

        chosen = list(compress(inputs, mask))
        with torch.enable_grad():
            if transform.by_autograd:
                with exact_layers():
                    _, self.results = body(
                        [x if x.requires_grad else x.detach().requires_grad_() for x in chosen]
                    )
            else:
                self._reverse = levels.ReversePass(
                    _call(body, chosen, transform.stops_tangents), lambda _: None, is_grad=not is_mapped_later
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
        for i, leaf in enumerate(self._chosen):
            leaf.register_hook(lambda gradient, i=i: None if gradient is None else reached.add(i))
        gradients = self._reverse.pull(given, retain_graph=create_graph, create_graph=create_graph)
        return [gradient if i in reached else None for i, gradient in enumerate(gradients)]


def _vmaps_of_the_pullback(backward: Transposed, later: Sequence[Transform]) -> list[Any]:
    """The vmaps after a backward pass that its forward pass never saw. Under them it would draw other masks."""
    is_outside = lambda x: type(x) is Batched and x.is_new and not any(x.mask[: len(backward.mask)])
    return list(takewhile(is_outside, later))


def repeats_under_a_new_vmap(nest: Nest) -> bool:
    """Whether the function is called again under a vmap that its first call was not under."""
    new = sum(type(transform) is Batched and transform.is_new for transform in nest)
    backward = ((i, transform) for i, transform in enumerate(nest) if type(transform) is Transposed)
    return new > sum(len(_vmaps_of_the_pullback(transform, nest[i + 1 :])) for i, transform in backward)
