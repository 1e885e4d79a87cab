"""Plain autograd as the rules of a program, on a graph that was built once."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ftcheck._program.function import ByReverse, Function
from ftcheck._program.program import Mask, Program, VmapLevel, merged
from ftcheck._tape.scopes import any_hooks_allowed
from ftcheck._torch.autograd import runs_users_backward, set_forward_grad_enabled, will_run
from ftcheck._torch.nodes import all_nodes, is_an_error
from ftcheck._torch.overrides import no_function_modes
from ftcheck._util.refuse import refusing_if
from ftcheck._util.trees import is_inexact
from ftcheck.errors import RematError

_PROBE = -256.0  # a power of two, so that a linear pullback rounds alike


def gradients_of(
    results: Sequence[Tensor], leaves: Sequence[Tensor], cotangents: Sequence[Tensor], also: Sequence[Any] = ()
) -> list[Tensor]:
    """Zeros where there is no path. They have a graph if grad mode is on. The nodes in `also` run too."""
    pairs = [(y, g) for y, g in zip(results, cotangents, strict=True) if y.requires_grad]
    wanted, found = tuple(leaf.requires_grad and bool(pairs) for leaf in leaves), ()
    if any(wanted):
        outputs, given = zip(*pairs, strict=True)
        edges = [GradientEdge(*edge) for node in also for edge in node.next_functions if edge[0] is not None]
        chosen: Any = [*compress(leaves, wanted), *edges]
        with no_function_modes(), any_hooks_allowed():  # those of the transforms around the call
            found = torch.autograd.grad(
                outputs, chosen, given, True, torch.is_grad_enabled(), allow_unused=True
            )
    gradients = merged([None] * len(leaves), wanted, found[: sum(wanted)])
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)]


@contextmanager
def opaque_backwards(results: Sequence[Tensor], but: Container[Any] = ()) -> Iterator[list[str]]:
    """Lists each custom backward that is given a cotangent with a graph, and returns a gradient with none."""
    names: list[str] = []

    def check(name: str, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        is_cut = lambda tensor: tensor is not None and (not tensor.requires_grad or is_an_error(tensor.grad_fn))
        if any(cotangent is not None and cotangent.requires_grad for cotangent in cotangents) and any(
            map(is_cut, gradients)
        ):
            names.append(name)

    with ExitStack() as exits:
        for node in all_nodes(results):
            if runs_users_backward(node) and node not in but:
                name = "a custom_vjp" if "_Pullback" in node.name() else node.name().removesuffix("Backward")
                exits.enter_context(node.register_hook(partial(check, name)))
        yield names


def refuse_opaque(name: str, transform: str) -> RematError:
    return RematError(
        f"{transform}: the backward of {name} cannot be differentiated, so there is only a first derivative, "
        "in reverse mode. Use grad or vjp alone, or write that backward in torch ops."
    )


def check_linear(pull: Function, results: Sequence[Tensor], name: str) -> Function:
    """A tangent is the transpose of a pullback only if that is linear. One that clips is not.

    The tangents must go through the function that this returns, so that a graph keeps the check.
    """
    with torch.no_grad(), set_forward_grad_enabled(False):
        probes = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in results]
        differs = torch.zeros((), dtype=torch.bool, device="cpu")
        for got, once in zip(pull([probe * _PROBE for probe in probes]), pull(probes), strict=True):
            error, size = (got / _PROBE - once).norm(), once.norm()
            differs = differs | got.isfinite().all() & (error > torch.finfo(size.dtype).eps ** 0.5 * size)
    checked = refusing_if(
        differs,
        f"{name}: a custom backward or a hook in fn is not linear in its cotangent, so fn has no forward "
        "derivative. Use reverse mode alone.",
    )
    return lambda tangents: list(map(checked, tangents))


class AutogradGraph(NamedTuple):
    """Results that autograd has computed from some leaves."""

    leaves: Sequence[Tensor]
    results: Sequence[Tensor]
    state: Callable[[], AbstractContextManager[None]]  # that of the forward pass
    opaque: Sequence[str] = ()  # the backwards that made them, and left no graph
    pruned: Sequence[Any] = ()  # custom nodes that lead to no leaf, and must run as under `.backward()`
    saves_an_intermediate: str | None = None  # a custom Function whose backward is a constant in its inputs
    primals: int = 0  # in the graph of a backward pass, how many leaves are those of the first graph

    def at(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The results, as a function of tensors that equal the leaves. No Python of the user's runs again."""
        return list(_Reuse.apply(lambda: self, *inputs))


class _Reuse(torch.autograd.Function):
    """Its backward is a backward pass in the graph, which is a graph in turn."""

    @staticmethod
    def forward(ctx: Any, graph: Callable[[], AutogradGraph], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.graph, ctx.inputs = graph(), inputs
        ctx.set_materialize_grads(False)
        return tuple(result.detach().clone() for result in ctx.graph.results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        graph: AutogradGraph = ctx.graph
        if graph.opaque:
            raise refuse_opaque(graph.opaque[0], "from_autograd")
        if graph.saves_an_intermediate and any(
            will_run(node) for node, _ in ctx.next_functions[: graph.primals]
        ):
            raise RematError(
                f"from_autograd: the custom Function {graph.saves_an_intermediate} saves an intermediate "
                "result, so autograd would get its second derivative wrong. Save its inputs or outputs, and "
                "compute the rest in its backward."
            )
        results = [y for y, g in zip(graph.results, cotangents, strict=True) if g is not None]
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        leaves = [tensor.detach().requires_grad_(torch.is_grad_enabled()) for tensor in given]
        with graph.state(), opaque_backwards(results, but=graph.pruned) as opaque:
            gradients = gradients_of(results, graph.leaves, leaves, also=graph.pruned)
        backward = graph._replace(leaves=[*graph.leaves, *leaves], results=gradients, opaque=opaque, pruned=())
        return None, *backward._replace(primals=graph.primals or len(graph.leaves)).at([*ctx.inputs, *given])


class ByAutograd(ByReverse):
    """`batched` is a loop, `transposed` is `torch.autograd.grad`, and `tangent` is that twice."""

    known_paths: Sequence[tuple[int, int]] = ()
    _primals = 0  # in a tangent program, how many inputs the first half of the results depends on

    @staticmethod
    def vjp(
        fn: Function, inputs: Sequence[Tensor], mask: Mask, used: Mask | None
    ) -> tuple[list[Tensor], Function]:
        with torch.enable_grad():
            chosen = [
                x.clone() if x.requires_grad else x.detach().requires_grad_() for x in compress(inputs, mask)
            ]
            results = fn(merged(inputs, mask, chosen))
        picked = list(compress(results, used or map(is_inexact, results)))
        return results, lambda cotangents: gradients_of(picked, chosen, cotangents)

    def push(
        self, inputs: Sequence[Tensor], mask: Mask, tangents: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        with torch.no_grad():
            results, pull = self.vjp(self.fn, inputs, mask, None)
            checked = check_linear(pull, list(filter(is_inexact, results)), "from_autograd")
        results, pushed = super().push(inputs, mask, tangents)
        return results, checked(pushed)

    def paths(self) -> Sequence[tuple[int, int]]:
        return self.known_paths

    def tangent(self, mask: Mask) -> Program:
        program: Any = super().tangent(mask)
        program._primals, program.known_paths = len(mask), self.known_paths  # noqa: SLF001
        return program  # type: ignore[no-any-return]

    def batched(self, level: VmapLevel) -> Program:
        shared, only_tangents = set[int](), self._primals and not any(level.mask[: self._primals])

        def loop(inputs: Sequence[Tensor]) -> list[Tensor]:
            examples = zip(*(tensor.unbind() for tensor in compress(inputs, level.mask)), strict=True)
            results = list(
                zip(*(self.fn(merged(inputs, level.mask, example)) for example in examples), strict=True)
            )
            shared.update(range(len(results) // 2 if only_tangents else 0))
            return [result[0] if i in shared else torch.stack(result) for i, result in enumerate(results)]

        program = type(self)(loop, [*self.unbatched, shared])
        program.known_paths = self.known_paths
        return program
