"""Run a function under one torch.func level. Every derivative is built from these two."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._engine import scopes
from ftcheck._engine.nest import NO_HOOKS_INSIDE
from ftcheck._torch import functorch
from ftcheck._torch.autograd import HOOKS_REFUSED, hooks_removed, in_dual_level
from ftcheck._transforms.common import Differentiated, split_aux
from ftcheck._tree import Flat
from ftcheck.errors import RematError


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """torch.func refuses to meet saved-tensor hooks, in words that name neither party."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError or HOOKS_REFUSED not in str(error):
            raise
        raise RematError(
            "torch.func's grad, vjp, jacrev and hessian cannot start inside remat: use ftcheck.grad, "
            f"ftcheck.vjp, ftcheck.jacrev or ftcheck.hessian. Also, {NO_HOOKS_INSIDE}"
        ) from error


class Call(NamedTuple):
    """The user's function, with its arguments."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: Differentiated
    has_aux: bool
    transform: str

    def run(self, tensors: Sequence[Tensor]) -> tuple[Flat, Flat]:
        """Call it on the current level's `tensors`. Returns the output and the aux."""
        positions = self.inputs.positions
        args = [arg if i in positions else _adopt(arg, f"args[{i}]") for i, arg in enumerate(self.args)]
        kwargs = {key: _adopt(arg, f"kwargs[{key!r}]") for key, arg in self.kwargs.items()}
        with explaining_refusals():
            result = self.fn(*self.inputs.substitute(args, tensors), **kwargs)
        output, aux = split_aux(result, self.has_aux, self.transform)
        return Flat(output, "output"), Flat(aux, "aux")


def _adopt(tree: Any, name: str) -> Any:
    """Wrap an argument's tensors for this level, which forbids writes to any that it has not wrapped."""
    flat, level = Flat(tree, name), functorch.current_level()
    return (
        flat.rebuild(functorch.wrap_tracking(each, level) for each in flat.tensors) if flat.places else tree
    )


def _is_tracked(tensors: Sequence[Tensor]) -> bool:
    return any(layer.requires_grad for tensor in tensors for layer in functorch.layers(tensor))


class Reverse:
    """A forward pass that has been run, and whose level has exited.

    Pulling back after the exit leaves only the outer levels to record the backward pass.
    `torch.func.grad` does it before, and so builds a graph that nobody can use.
    """

    def __init__(self, call: Call, check_output: Callable[[Flat], None]) -> None:
        def body(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with scopes.hooks_under_a_transform(hooks):
                self.output, self._aux = call.run(tensors)
            check_output(self.output)
            return self.output.tensors, self._aux.tensors

        watch = scopes.RegionWatch()
        with hooks_removed() as hooks:
            self.outputs, self._pullback, aux = torch.func.vjp(body, *call.inputs.tensors, has_aux=True)  # type: ignore[misc]
        self._has_regions = watch.saw_one()
        self._is_tracked = _is_tracked(self.outputs)
        self.aux = self._aux.drop_tensors().rebuild(aux)
        self.output.drop_tensors()

    def pull(
        self, cotangents: list[Tensor], retain_graph: bool, create_graph: bool | None = None
    ) -> list[Tensor]:
        if create_graph is None:
            create_graph = torch.is_grad_enabled()
        if not create_graph and in_dual_level():
            # Only the formulas that build a graph all have forward derivatives. Cloning cuts that graph.
            gradients = self._pullback(cotangents, retain_graph, True)
            with torch.no_grad():
                return [gradient.clone() for gradient in gradients]
        recorded = create_graph and self._has_regions and (self._is_tracked or _is_tracked(cotangents))
        with scopes.recorded_backward() if recorded else nullcontext():
            return list(self._pullback(cotangents, retain_graph, create_graph))


class Forward:
    """A forward pass that has been run with tangents."""

    def __init__(self, call: Call, tangents: Sequence[Tensor], strict: bool = False) -> None:
        def body(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            self.output, self._aux = call.run(tensors)
            check_has_tensors(self.output, call.transform)
            return self.output.tensors, self._aux.tensors

        if not tangents:
            raise ValueError(f"{call.transform}: there is no tensor to differentiate")
        self.outputs, self.tangents, aux = torch.func.jvp(  # type: ignore[misc]
            body, tuple(call.inputs.tensors), tuple(tangents), strict=strict, has_aux=True
        )
        self.aux = self._aux.drop_tensors().rebuild(aux)
        self.output.drop_tensors()


def check_has_tensors(output: Flat, transform: str) -> None:
    if not output.places:
        got = type(output.rebuild([])).__name__
        raise TypeError(f"{transform}: fn must return a tensor or a pytree with one in it, got {got}")
