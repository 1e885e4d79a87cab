"""`as_function`: a module as a pure function of its parameters and buffers."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import wrap_torch_function

from ftcheck._rules.branches import is_mapped
from ftcheck._rules.mapped import mapped_zero
from ftcheck._rules.statistics import FollowsStatistics
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.functorch import data_of
from ftcheck._torch.nodes import all_nodes, is_checkpointed, sequence_number
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

Tensors = dict[str, Tensor]


@contextmanager
def _with_attributes(settings: Sequence[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    before = [getattr(module, name) for module, name, _ in settings]
    try:
        for module, name, value in settings:
            setattr(module, name, value)
        yield
    finally:
        for (module, name, _), value in zip(settings, before, strict=True):
            setattr(module, name, value)


def _checked(given: Any, shapes: dict[str, torch.Size], name: str) -> Tensors:
    """`functional_call` would take the module's own tensor for one that is missing."""
    if not isinstance(given, Mapping):
        raise TypeError(f"apply: {name} must be a dict as from as_function, got {type(given).__name__}")
    if missing := [key for key in shapes if key not in given]:
        raise TypeError(f"apply: {name}[{missing[0]!r}] is missing")
    for key, tensor in given.items():
        if key not in shapes:
            raise TypeError(f"apply: {name}[{key!r}] is not among the {name} that as_function gave")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"apply: {name}[{key!r}] must be a tensor, got {type(tensor).__name__}")
        if name == "params" and tensor.shape != shapes[key]:
            raise TypeError(
                f"apply: params[{key!r}] has shape {list(tensor.shape)}, and the module's {list(shapes[key])}"
            )
    return dict(given)


def _places_of(module: nn.Module) -> dict[str, str]:
    """For each attribute that holds a tensor: the first name of that tensor.

    `functional_call` would tie them itself, but it fails to restore a submodule that is registered twice.
    """
    first = {id(tensor): name for name, tensor in (*module.named_buffers(), *module.named_parameters())}
    return {
        name: first[id(tensor)]
        for prefix, child in module.named_modules()
        for members in (child.named_parameters, child.named_buffers)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
    }


def _check_no_new_buffers(module: nn.Module, known: Container[str]) -> None:
    for name in [name for name, _ in module.named_buffers() if name not in known]:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, None)
        raise RematError(f"apply: the module has made a new buffer, {name!r}. Call it once before as_function.")


def _check_no_checkpoints(output: Any, start: int) -> None:
    """Those of torch call the module again in the backward pass, when it has its own weights back."""
    is_recent = lambda node: sequence_number(node) >= start
    results = [data_of(tensor) for tensor in Flat(output, "output").tensors]
    if any(is_recent(node) and is_checkpointed(node) for node in all_nodes(results, is_recent)):
        raise RematError(
            "apply: the module uses torch's checkpoint, whose backward pass would run it with its own weights "
            "and not with params. Turn its gradient checkpointing off, and use ftcheck.remat_modules."
        )


@wrap_torch_function(lambda statistics, given: given)  # mixed mode then sees one call, whatever is mapped
def _one_for_each_example(statistics: list[Tensor], given: list[Tensor]) -> list[Tensor]:
    if not (mapped := list(filter(is_mapped, given))):
        return statistics
    zero = mapped_zero(mapped)
    return [tensor + zero.to(tensor) for tensor in statistics]


def as_function(module: nn.Module) -> tuple[Callable[..., tuple[Any, Tensors]], Tensors, Tensors]:
    """Turn a module into a function that writes to nothing, in the mode that the module is in now.

    Frozen parameters stay in the module, and tied ones stay tied. Running statistics have derivatives.

    Args:
        module: Its `train()` or `eval()` mode is kept, whatever is done to it later.

    Returns:
        `(apply, params, buffers)`. `params` has the trainable parameters by name and `buffers` the buffers,
        detached and not copied. `apply(params, buffers, *args, **kwargs)` returns `(output, new_buffers)`.

    Note:
        For a `.backward()` into the module, pass its own parameters. A write to a parameter or a Python
        attribute happens, as in `functional_call`, but for an embedding's `max_norm`. torch's own
        checkpointing and a buffer that the first call makes are refused. A batch or instance norm is captured
        by a `jit` around `apply`, and not by one inside the module, or with `momentum=None`.

    >>> apply, params, buffers = as_function(torch.nn.BatchNorm1d(1))
    >>> _, new_buffers = apply(params, buffers, torch.tensor([[1.0], [3.0]]))
    >>> buffers["running_mean"], new_buffers["running_mean"]
    (tensor([0.]), tensor([0.2000]))
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"as_function: module must be an nn.Module, got {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("as_function: a lazy module has no weights yet. Call it once first.")
    params = {name: weight.detach() for name, weight in module.named_parameters() if weight.requires_grad}
    buffers = {name: buffer.detach() for name, buffer in module.named_buffers()}
    shapes = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in (params, buffers)]
    # jit's guard finds the attribute's name here, and so reads the modes before they are set.
    modes = [(child, "training", child.training) for child in module.modules()]
    places, has_floats = _places_of(module), any(map(torch.is_floating_point, buffers.values()))
    is_a_statistic = lambda owner, _, name: name.startswith("running_") and module.get_submodule(owner).training
    updated = [name for name in buffers if is_a_statistic(*name.rpartition("."))]
    # An embedding with a `max_norm` writes to its weight.
    limited = {
        id(child.weight)
        for child in module.modules()
        if getattr(child, "max_norm", None) and hasattr(child, "weight")
    }
    written = [name for name, weight in module.named_parameters() if id(weight) in limited]

    def apply(params: Tensors, buffers: Tensors, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensors]:
        params, buffers = _checked(params, shapes[0], "params"), _checked(buffers, shapes[1], "buffers")
        tensors = params | {name: buffer.clone() for name, buffer in buffers.items()}
        tensors |= {
            name: (params[name] if name in params else module.get_parameter(name)).clone() for name in written
        }
        if updated:
            given = Flat((params, buffers, args, kwargs), "arguments").tensors
            tensors |= zip(
                updated, _one_for_each_example([tensors[name] for name in updated], given), strict=True
            )
        swapped, start = (
            {place: tensors[name] for place, name in places.items() if name in tensors},
            next_sequence_number(),
        )
        with _with_attributes(modes), FollowsStatistics() if has_floats else nullcontext():
            output = functional_call(module, swapped, args, kwargs, tie_weights=False)
        _check_no_new_buffers(module, places)
        with no_torch_function():
            _check_no_checkpoints(output, start)
        return output, {name: swapped[name] for name in buffers}

    return apply, params, buffers
