"""The cache of captured graphs, and the key that says which one a call may use."""

import operator
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ftcheck._jit.backends import BACKENDS, Run, offset_inputs
from ftcheck._jit.capture import capture
from ftcheck._jit.guards import Guard
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.compiler import transforms_are_active
from ftcheck._torch.dispatch import is_tracing, without_transforms
from ftcheck._torch.tensors import kind_of
from ftcheck._transforms.common import check_callable, wraps
from ftcheck._util.caches import LRUCache
from ftcheck._util.state import Precision
from ftcheck._util.trees import Flat, key_orders
from ftcheck.errors import RematError

P = ParamSpec("P")
R = TypeVar("R")

_CACHE_SIZE = 16
_WARN_AT = 8  # captures


class _Entry(NamedTuple):
    """One captured graph, and when it may be used."""

    run: Run
    output: Flat
    guard: Guard
    offsets: dict[int, Any]  # of the inputs whose index in their storage the graph depends on

    def fits(self, tensors: list[Tensor]) -> bool:
        return all(tensors[i].storage_offset() == at for i, at in self.offsets.items()) and self.guard.holds()


def _static(flat: Flat, index: int) -> object:
    leaf = flat.leaves[index]
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"jit: {flat.path(index)} must be a tensor, a pytree or hashable, got {type(leaf).__name__}"
        ) from None
    return type(leaf), leaf.hex() if type(leaf) is float else leaf  # 0.0 is not -0.0, and NaN is NaN


def _key(args: Flat, kwargs: Flat, tensors: list[Tensor]) -> Hashable:
    """All that the graph may depend on."""
    storages: dict[int, int] = {}
    objects: dict[int, int] = {}
    described = [
        (
            *(kind_of(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad),
            *(first := storages.setdefault(id(t.untyped_storage()), i), objects.setdefault(id(t), i)),
            t.storage_offset() - tensors[first].storage_offset(),
        )
        for i, t in enumerate(tensors)
    ]
    static = [
        None if isinstance(leaf, Tensor) else _static(flat, index)
        for flat in (args, kwargs)
        for index, leaf in enumerate(flat.leaves)
    ]
    modes = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        Precision().key(),
        torch.get_default_device(),
    )
    return args.spec, kwargs.spec, *described, *static, *modes


def _must_run_as_is(tensors: list[Tensor]) -> bool:
    """A graph of final kernels has lost the custom derivatives and the regions that an outer level needs."""
    if transforms_are_active() or in_dual_level() or is_tracing():
        return True
    tracking = torch.is_grad_enabled()
    return any((tracking and tensor.requires_grad) or not kind_of(tensor).dense for tensor in tensors)


def _check_plain(output: Flat) -> None:
    for index, leaf in enumerate(output.leaves):
        if (
            any(isinstance(each, Tensor) for each in getattr(leaf, "__dict__", {}).values())
            and index not in output.indices
        ):
            raise TypeError(
                f"jit: {output.path(index)} holds tensors, so {type(leaf).__name__} must be a pytree node"
            )


def _capture(fn: Callable[..., Any], args: Flat, kwargs: Flat, backend: str) -> _Entry:
    outputs: list[Flat] = []

    def flat_fn(*fakes: Tensor) -> list[Tensor]:
        given = args.rebuild(fakes[: len(args.indices)]), kwargs.rebuild(fakes[len(args.indices) :])
        before = Flat(given, "arguments")
        outputs.append(Flat(fn(*given[0], **given[1]), "output"))
        after = Flat(given, "arguments")
        if after.spec != before.spec or not all(map(operator.is_, after.leaves, before.leaves)):
            raise RematError(
                "jit: fn changes a container among its arguments, which a graph cannot. Return it."
            )
        _check_plain(outputs[0])
        return outputs[0].tensors

    tensors = [*args.tensors, *kwargs.tensors]
    guard = Guard([fn, *(leaf for leaf in (*args.leaves, *kwargs.leaves) if not isinstance(leaf, Tensor))])
    # The tracer would take one tensor that is passed twice for a single input.
    separate = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    graph = capture(flat_fn, separate, guard.generators)
    offsets = {i: tensors[i].storage_offset() for i in offset_inputs(graph.graph)}
    guard = guard.after_the_call()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        run = BACKENDS[backend](graph, [tensor.detach() for tensor in tensors])
    return _Entry(run, outputs[0].drop_tensors(), guard, offsets)


def jit(fn: Callable[P, R], *, backend: Literal["eager", "inductor"] = "eager") -> Callable[P, R]:
    """Capture `fn`, with its transforms and recomputation, as one graph, and run that on later calls.

    The Python of `fn` runs at each capture only. New shapes, dtypes, structure, other arguments or
    closed-over Python values capture again. Tensors must come in as arguments. Under another transform,
    or if an argument needs a gradient, `fn` runs as it is.

    Args:
        fn: Typically a whole step, such as a gradient or a Hessian-vector product.
        backend: "eager" runs torch's kernels one by one. "inductor" compiles them, which takes a while.

    Returns:
        A function with the signature of `fn`.

    >>> from ftcheck import grad, remat
    >>> jit(grad(remat(torch.sin)))(torch.tensor(0.0))
    tensor(1.)
    """
    check_callable(fn, "jit")
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"jit: backend must be 'eager' or 'inductor', got {backend!r}")
    cache, captures = LRUCache[Hashable, _Entry](_CACHE_SIZE), 0

    @wraps(fn)
    def jitted(*args: P.args, **kwargs: P.kwargs) -> Any:
        nonlocal captures
        flat_args, flat_kwargs = Flat(args, "args"), Flat(kwargs, "kwargs")
        tensors = [*flat_args.tensors, *flat_kwargs.tensors]
        if _must_run_as_is(tensors):
            return fn(*args, **kwargs)
        key = _key(flat_args, flat_kwargs, tensors), key_orders((args, kwargs))
        entry = cache.get(key)
        if entry is None or not entry.fits(tensors):
            if (captures := captures + 1) == _WARN_AT:
                warnings.warn(
                    f"jit has captured {getattr(fn, '__name__', fn)} {captures} times. Keep shapes fixed, and "
                    "pass numbers that change as tensors.",
                    stacklevel=3,
                )
            cache[key] = entry = _capture(fn, flat_args, flat_kwargs, backend)
        with without_transforms():
            results = entry.run(*tensors)
        # The graph has no `detach` left, so a result may be an argument itself.
        return entry.output.rebuild(each.detach() if each.requires_grad else each for each in results)

    return jitted
