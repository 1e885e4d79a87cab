"""`from_autograd`: code that was written for plain autograd, under every transform."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import optree
import torch
from torch import Tensor

from ftcheck._program.call import call
from ftcheck._rules.routing import ExactLayers
from ftcheck._tape.scopes import name_of
from ftcheck._torch import functorch
from ftcheck._torch.autograd import runs_users_backward
from ftcheck._torch.nodes import all_nodes, leading_to, leaf_of, paths_between, saved_by
from ftcheck._torch.overrides import find_mode
from ftcheck._transforms.common import check_callable, wraps
from ftcheck._transforms.copies import copyable
from ftcheck._transforms.custom.escapes import mark_escapes
from ftcheck._transforms.custom.examples import Examples
from ftcheck._transforms.custom.graphs import AutogradGraph, ByAutograd
from ftcheck._transforms.custom.levels import levels_of, refuse_mixed_mode
from ftcheck._transforms.custom.stand_ins import Example, SameStandIns
from ftcheck._transforms.mixed.calls import shown
from ftcheck._transforms.refusals import refuse_stand_in
from ftcheck._util.modules import noting_tensors
from ftcheck._util.trees import Flat, is_inexact
from ftcheck.errors import RematError

P = ParamSpec("P")
R = TypeVar("R")
# A tensor and what stands for it in a graph, by its id and whether they are one. A graph may have both.
_Leaves = dict[tuple[int, bool], tuple[Tensor, Tensor]]


@copyable
def from_autograd(fn: Callable[P, R]) -> Callable[P, R]:
    """Let code that only plain autograd can run go under any transform.

    That covers a custom Function whose `forward` takes `ctx`, a custom op with `register_autograd`, backward
    hooks, `requires_grad_`, sparse matrices and `.numpy()`. `fn` runs once on plain tensors, or once for each
    example under `vmap`, and every derivative comes from `torch.autograd.grad` on that run's graph.

    Args:
        fn: A function of pytrees. What it closes over is differentiated too.

    Returns:
        A function with the arguments of `fn`.

    Note:
        A value that passes through `.detach().numpy()` is a constant. It raises if `fn` writes to a
        differentiated argument, leaves a tensor in a list or an attribute for the loss to use, or has a
        backward that calls `.backward()` into a differentiated tensor. torch's reentrant checkpoint raises
        too, and the other kind does around a layer whose derivatives ftcheck corrects, such as `LayerNorm`.

    >>> from ftcheck import grad, vmap
    >>> cube = from_autograd(lambda x: x**3 if x.detach().numpy() > 0 else -x)
    >>> vmap(grad(cube))(torch.tensor([2.0, -1.0]))
    tensor([12., -1.])
    """
    check_callable(fn, "from_autograd")

    @wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not functorch.current_level():
            return fn(*args, **kwargs)
        refuse_mixed_mode(f"from_autograd of {name_of(fn)}")
        return _call(fn, shown(Flat((args, kwargs), "arguments")))

    return wrapped


def _call(fn: Callable[..., Any], arguments: Flat) -> Any:
    states: dict[Example, Any] = {}  # a custom backward may call a module again, as an adjoint method does

    def run(example: Example) -> Flat:
        args, kwargs = arguments.rebuild(map(example.plain, arguments.tensors))
        with torch.enable_grad(), noting_tensors(example.used_for) as states[example]:
            output = Flat(fn(*args, **kwargs), "output").opened(is_inexact, "from_autograd")
        output.leaves = list(map(example.swap, output.leaves))
        return output

    examples = Examples(run, [tensor.device for tensor in arguments.tensors], tracks=True)
    output = examples.output()
    _guard([x for example, _ in examples.runs for _, x in example.stand_ins.values() if x.requires_grad])
    leaves, pruned = zip(*(_prepare(example, flat.tensors) for example, flat in examples.runs), strict=True)
    inputs = {key: tensor for found in leaves for key, (tensor, _) in found.items()}
    floats = [list(filter(is_inexact, flat.tensors)) for _, flat in examples.runs]
    graphs = [
        AutogradGraph(
            [found[key][1] if key in found else _unused(tensor) for key, tensor in inputs.items()],
            results,
            states[example],
            pruned=nodes,
            saves_an_intermediate=_with_an_intermediate(example, results),
        )
        for found, nodes, results, (example, _) in zip(leaves, pruned, floats, examples.runs, strict=True)
    ]

    def reuse(given: Sequence[Tensor]) -> list[Tensor]:
        return graphs[int(given[0]) if len(graphs) > 1 else 0].at(given[1:])

    program = ByAutograd(reuse)
    program.known_paths = sorted({path for results in floats for path in paths_between(results)})
    results = iter(call(program, [examples.numbers(), *inputs.values()]) if floats[0] else ())
    columns = zip(*(flat.tensors for _, flat in examples.runs), strict=True)
    returned = [next(results) if is_inexact(column[0]) else examples.gathered(column) for column in columns]
    for example, _ in examples.runs:
        mark_escapes(_tracked(example), list(example.varying.values()) if examples.levels else ())
    return output.rebuild(returned)


def _tracked(example: Example) -> list[Tensor]:
    """The live tensors of a run that depend on what a transform differentiates."""
    stand_ins = [
        x for tensor, x in example.stand_ins.values() if any(level.number for level in levels_of(tensor))
    ]
    made = [tensor for tensor in example.private.values() if tensor.grad_fn is not None]
    needed = leading_to(stand_ins, all_nodes(made))
    return [*stand_ins, *(tensor for tensor in made if tensor.grad_fn in needed)]


def _with_an_intermediate(example: Example, results: Sequence[Tensor]) -> str | None:
    """The name of a custom Function that has saved an intermediate result, which has no derivative."""
    for node in filter(runs_users_backward, all_nodes(results) if example.unrecorded else ()):
        held: Any = [*saved_by(node), *vars(node).values()]
        saved: list[Any] = optree.tree_leaves(held)
        if any(id(tensor) in example.unrecorded and not tensor.requires_grad for tensor in saved):
            return str(node.name()).removesuffix("Backward")
    return None


def _guard(stand_ins: Sequence[Tensor]) -> None:
    """Refuse any gradient that reaches them except through the results."""
    for stand_in in stand_ins:
        stand_in.register_post_accumulate_grad_hook(refuse_stand_in)
    if (routing := find_mode(ExactLayers)) is not None:
        routing.stand_ins.update({id(stand_in): stand_in for stand_in in stand_ins})


def _unused(tensor: Tensor) -> Tensor:
    with functorch.down_to(0):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _prepare(example: Example, results: Sequence[Tensor]) -> tuple[_Leaves, list[Any]]:
    """Ready a run for its backward pass. Returns its leaves, and the custom nodes that lead to none of them.

    A custom backward may reach a tensor that the graph does not, as a reentrant checkpoint does by a
    `.backward()` of its own. So each one must run, and meet the guard, even if the graph shows no reason to.
    """
    nodes = all_nodes(results)
    leaves = _leaves(example, results, nodes)
    if not (custom := list(filter(runs_users_backward, nodes))):
        return leaves, []
    for node in custom:
        SameStandIns(example).around(node)
    needed = leading_to([leaf for _, leaf in leaves.values()], nodes)
    pruned = [node for node in custom if node not in needed]
    seen = [*example.stand_ins.values(), *((leaf, leaf) for leaf, _ in example.gradients.values() if pruned)]
    return {
        (id(tensor), tensor is leaf): (tensor, leaf) for tensor, leaf in seen if leaf.requires_grad
    } | leaves, pruned


def _leaves(example: Example, results: Sequence[Tensor], nodes: Sequence[Any]) -> _Leaves:
    """Each tensor that the graph of the results leads to."""
    pairs = {id(stand_in): (tensor, stand_in) for tensor, stand_in in example.stand_ins.values()}
    found = {}
    reached = map(leaf_of, nodes)
    for leaf in (*reached, *(result for result in results if result.requires_grad and result.grad_fn is None)):
        if leaf is not None and functorch.level_of(leaf) != -1:
            raise RematError(
                "from_autograd: fn hands a tensor that it closes over straight to a custom Function, where it "
                "cannot be followed. Pass that tensor to fn as an argument, or put functional_call inside fn."
            )
        if leaf is not None and id(leaf) not in example.private:
            tensor, stand_in = pairs.get(id(leaf), (leaf, leaf))
            found[id(tensor), tensor is stand_in] = tensor, stand_in
    return found
