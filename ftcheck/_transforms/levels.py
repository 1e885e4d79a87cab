"""Run a function under one torch.func level. Every derivative is built from these two."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._program.call import unexpanded
from ftcheck._program.stops import StopsTangents, active_stops, hiding_outer_tangents
from ftcheck._rules.routing import exact_layers
from ftcheck._rules.tangents import known
from ftcheck._tape import scopes
from ftcheck._tape.tape import tick
from ftcheck._torch import functorch
from ftcheck._torch.autograd import hooks_removed, in_dual_level
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._transforms.common import Differentiated, check_inexact, flat_result, split_aux
from ftcheck._transforms.mixed.calls import show_before_wrapping
from ftcheck._transforms.refusals import (
    check_no_stand_ins,
    explaining_dtensors,
    explaining_refusals,
    explaining_streams,
)
from ftcheck._transforms.saved import Saved
from ftcheck._util.interrupts import clean_interrupts
from ftcheck._util.trees import Flat


class Application(NamedTuple):
    """The user's function, with its arguments."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: Differentiated
    has_aux: bool
    transform: str
    stops_tangents: bool = False  # in reverse mode, as a Hessian needs

    def run(self, tensors: Sequence[Tensor]) -> tuple[Flat, Flat]:
        """Call it on the current level's `tensors`. Returns the output and the aux."""
        positions = self.inputs.positions
        with explaining_refusals(), StopsTangents() if self.stops_tangents else nullcontext():
            args = [arg if i in positions else _adopt(arg, f"args[{i}]") for i, arg in enumerate(self.args)]
            kwargs = {key: _adopt(arg, f"kwargs[{key!r}]") for key, arg in self.kwargs.items()}
            result = self.fn(*self.inputs.substitute(args, tensors), **kwargs)
        output, aux = split_aux(result, self.has_aux, self.transform)
        output = flat_result(output, "output", self.transform)
        check_no_stand_ins(output.tensors)
        return output, flat_result(aux, "aux", self.transform)


def _adopt(tree: Any, name: str) -> Any:
    """Wrap an argument's tensors for this level, which forbids writes to any that it has not wrapped."""
    flat, level = Flat(tree, name), functorch.current_level()
    return (
        flat.rebuild(functorch.wrap_tracking(tensor, level) for tensor in show_before_wrapping(flat.tensors))
        if flat.indices
        else tree
    )


def _is_tracked(tensors: Sequence[Tensor]) -> bool:
    with no_torch_function():
        return any(map(functorch.is_tracked, tensors))


class ReversePass:
    """A forward pass that has been run, and whose level has exited.

    Pulling back after the exit leaves only the outer levels to record the backward pass.
    `torch.func.grad` does it before, and so builds a graph that nobody can use.
    With `is_kept`, the user's code runs between this and a pullback, and may write to what was saved.
    """

    guarded_attributes = ("_saved",)

    def __init__(
        self,
        call: Application,
        check_output: Callable[[Flat], None],
        *,
        is_grad: bool = False,
        is_kept: bool = False,
    ) -> None:
        def body(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with scopes.hooks_under_a_transform(hooks), exact_layers(is_grad=is_grad):
                self.output, self.flat_aux = call.run(tensors)
            check_output(self.output)
            self._saved = Saved(self.output.tensors, call.transform) if is_kept else None
            return self.output.tensors, self.flat_aux.tensors

        start = tick()
        with hooks_removed() as hooks:
            self.outputs, self._pullback, self.aux_tensors = torch.func.vjp(
                body, *show_before_wrapping(call.inputs.tensors), has_aux=True
            )  # type: ignore[misc]
        self._is_under_a_transform = functorch.current_level() > 0 or in_dual_level()
        self._has_regions = scopes.region_opened_since(start)
        self._is_tracked = _is_tracked(self.outputs)
        self.aux = self.flat_aux.drop_tensors().rebuild(self.aux_tensors)
        self.output.drop_tensors()

    def pull(
        self, cotangents: list[Tensor], retain_graph: bool, create_graph: bool | None = None
    ) -> list[Tensor]:
        if create_graph is None:
            create_graph = torch.is_grad_enabled()
        if not create_graph and in_dual_level():
            # Only the formulas that build a graph all have forward derivatives. Cloning cuts that graph.
            gradients = self.pull(cotangents, retain_graph, create_graph=True)
            with torch.no_grad(), no_torch_function():
                if stops := active_stops():
                    return [stops[-1].without_tangents(Tensor.clone, [gradient], {}) for gradient in gradients]
                return [gradient.clone() for gradient in gradients]
        if self._saved is not None:
            self._saved.check()
            if self._saved.enter_a_capture():
                self._check_it_can_be_traced(create_graph)
                retain_graph = True
            self._saved = self._saved if retain_graph else None
        recorded = create_graph and self._has_regions and (self._is_tracked or _is_tracked(cotangents))
        with (
            clean_interrupts(),
            scopes.recorded_backward() if recorded else nullcontext(),
            explaining_streams(),
        ):
            return list(self._pullback(show_before_wrapping(cotangents), retain_graph, create_graph))

    def _check_it_can_be_traced(self, create_graph: bool) -> None:
        """In a capture that began after the forward pass, what that has saved is a constant."""
        made_outside = "fn calls a derivative from vjp or linearize that was made outside it"
        if self._has_regions or self._is_under_a_transform:
            raise scopes.CannotTrace(
                f"{made_outside}, under a transform or through remat", "Make it inside the jit."
            )
        if self._is_tracked and create_graph:
            cause = f"{made_outside}, from tensors that need gradients"
            raise scopes.CannotTrace(cause, "Call it under torch.no_grad(), or make it inside the jit.")


class TangentPass:
    """A forward pass that has been run with tangents."""

    def __init__(self, call: Application, tangents: Sequence[Tensor], strict: bool = False) -> None:
        def body(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with exact_layers() as self._routing:
                self.output, self._aux = call.run(tensors)
            check_has_tensors(self.output, call.transform)
            return self.output.tensors, self._aux.tensors

        if not tangents:
            raise ValueError(f"{call.transform}: there is no tensor to differentiate")
        primals = tuple(map(unexpanded, show_before_wrapping(call.inputs.tensors)))
        directions = tuple(show_before_wrapping(tangents))
        with hiding_outer_tangents(), explaining_dtensors():
            self.outputs, self.tangents, aux = torch.func.jvp(  # type: ignore[misc]
                body, primals, directions, strict=strict, has_aux=True
            )
        self.aux = self._aux.drop_tensors().rebuild(aux)
        self.output.drop_tensors()
        if self._routing.lost_tangent:
            self.tangents = known(self.tangents, self._routing.lost_tangent)


def check_has_tensors(output: Flat, transform: str) -> None:
    if not output.indices:
        got = type(output.rebuild([])).__name__
        raise TypeError(f"{transform}: fn must return a tensor or a pytree with one in it, got {got}")


def check_scalar(output: Flat, transform: str) -> None:
    value = output.rebuild(output.tensors)
    if not isinstance(value, Tensor):
        hint = " To return more than the loss, pass has_aux=True." if isinstance(value, tuple) else ""
        got = type(value).__name__
        raise TypeError(f"{transform}: the output of fn must be a scalar tensor, got {got}.{hint}")
    if value.dim() != 0:
        raise ValueError(
            f"{transform}: the output of fn must be a scalar, got shape {list(value.shape)}. "
            "Reduce it with sum() or mean(), or use vjp or jacrev."
        )
    check_inexact(output, transform, real=True)


def gradient_pass(call: Application) -> tuple[ReversePass, list[Tensor]]:
    """The forward pass of a scalar function, and the gradient for each differentiated tensor."""
    reverse = ReversePass(call, lambda output: check_scalar(output, call.transform), is_grad=True)
    return reverse, reverse.pull([torch.ones_like(*reverse.outputs)], retain_graph=False)


def reverse_gradient(call: Application) -> tuple[Tensor, Any, list[Tensor]]:
    """The value, the aux and the gradients."""
    reverse, gradients = gradient_pass(call)
    return reverse.outputs[0], reverse.aux, gradients
