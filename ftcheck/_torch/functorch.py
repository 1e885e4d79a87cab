"""torch.func's levels, and the wrapper that each level puts around a tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import private
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.dispatch import Context, WithoutModes, as_at_top_level, no_torch_function
from ftcheck._torch.tensors import kind_of, version

_current_level = private("torch._C:_functorch.maybe_current_level")
_interpreters = private("torch._C:_functorch.get_interpreter_stack")
_pop_level = private("torch._C:_functorch.pop_dynamic_layer_stack")
_push_level = private("torch._C:_functorch.push_dynamic_layer_stack")
_enter_grad = private("torch._C:_functorch._grad_increment_nesting")
_exit_grad = private("torch._C:_functorch._grad_decrement_nesting")
_enter_vmap = private("torch._C:_functorch._vmap_increment_nesting")
_exit_vmap = private("torch._C:_functorch._vmap_decrement_nesting")
_enter_jvp = private("torch._C:_functorch._jvp_increment_nesting")
_exit_jvp = private("torch._C:_functorch._jvp_decrement_nesting")
_Vmap = private("torch._C:_functorch.CVmapInterpreterPtr")
_Grad = private("torch._C:_functorch.CGradInterpreterPtr")
_Jvp = private("torch._C:_functorch.CJvpInterpreterPtr")
_GRAD = private("torch._C:_functorch.TransformType.Grad")
_VMAP = private("torch._C:_functorch.TransformType.Vmap")
_JVP = private("torch._C:_functorch.TransformType.Jvp")
_KINDS = {_GRAD: "Grad", _JVP: "Jvp", _VMAP: "Vmap"}
_interpreter = private("torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter")
_unwrap_batched = private("torch._C:_functorch._unwrap_batched")
_unwrap_tracking = private("torch._C:_functorch._unwrap_for_grad")
_set_grad = private("torch._C:_set_grad_enabled")
_set_forward_grad = private("torch._C:_set_fwd_grad_enabled")
_unpack_dual = private("torch:_unpack_dual")
_make_dual = private("torch:_make_dual")

level_of: Callable[[Tensor], int] = private("torch._C:_functorch.maybe_get_level")
unwrap: Callable[[Tensor], Tensor] = private("torch._C:_functorch.get_unwrapped")
is_batched: Callable[[Tensor], bool] = private("torch._C:_functorch.is_batchedtensor")
batch_dim: Callable[[Tensor], int] = private("torch._C:_functorch.maybe_get_bdim")
wrap_batched: Callable[[Tensor, int, int], Tensor] = private("torch._C:_functorch._add_batch_dim")
is_tracking: Callable[[Tensor], bool] = private("torch._C:_functorch.is_gradtrackingtensor")
wrap_tracking: Callable[[Tensor, int], Tensor] = private("torch._C:_functorch._wrap_for_grad")
is_dead: Callable[[Tensor], bool] = private("torch._C:_functorch.is_dead_tensor_wrapper")
is_legacy_batched: Callable[[Tensor], bool] = private("torch._C:_functorch.is_legacy_batchedtensor")
_wrap_legacy, _unwrap_legacy = private("torch:_add_batch_dim"), private("torch:_remove_batch_dim")

SingleLevelFunction: Any = private("torch.autograd.function:_SingleLevelFunction")  # torch.func leaves it alone
single_level_functions: Callable[[], Context] = private(
    "torch._functorch.utils:enable_single_level_autograd_function"
)


class Level:
    """The innermost transform, for a rule that handles it by hand."""

    def __init__(self) -> None:
        self._interpreter = _interpreter()
        self.kind, self.number = _KINDS[self._interpreter.key()], int(self._interpreter.level())

    def lower(self) -> Context:
        """Run on the level below."""
        context: Context = self._interpreter.lower()
        return context

    def lift(self, tensor: Tensor) -> Tensor:
        """Wrap for this grad or jvp level, unless it is wrapped already."""
        return tensor if level_of(tensor) == self.number else wrap_tracking(tensor, self.number)

    def unwrap(self, tensor: Tensor) -> Tensor:
        unwrapped: Tensor = _unwrap_tracking(tensor, self.number)
        return unwrapped

    def unwrap_batched(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        pair: tuple[Tensor, int | None] = _unwrap_batched(tensor, self.number)
        return pair

    def batch(self) -> tuple[int, str]:
        """The size and the randomness of this vmap level."""
        return self._interpreter.batch_size(), self._interpreter.randomness()


def innermost_level() -> Level | None:
    return Level() if _current_level() else None


def current_level() -> int:
    """The innermost transform's level. Plain autograd is level 0."""
    return _current_level() or 0


def active_levels() -> list[tuple[str, int]]:
    """Each transform, outermost first, as its kind ("Grad", "Jvp" or "Vmap") and its level."""
    return [(_KINDS.get(interpreter.key(), ""), interpreter.level()) for interpreter in _interpreters() or ()]


def started_under_no_grad(outer: int) -> bool:
    """Whether a grad level inside `outer` began under `no_grad`, and so hides its ops from `outer`."""
    inner = [
        interpreter
        for interpreter in _interpreters() or ()
        if interpreter.level() > outer and interpreter.key() == _GRAD
    ]
    return not all(_Grad(interpreter).prevGradMode() for interpreter in inner)


def hands_on_tangents(level: int) -> bool:
    """False for a jvp level that began with forward mode off, whose ops give the outer ones no tangent."""
    return bool(
        next(
            _Jvp(interpreter) for interpreter in _interpreters() if interpreter.level() == level
        ).prevFwdGradMode()
    )


def derivative_count() -> int:
    """How many of the transforms are no vmap."""
    return sum(interpreter.key() != _VMAP for interpreter in _interpreters() or ())


def jvp_levels() -> list[int]:
    return [interpreter.level() for interpreter in _interpreters() or () if interpreter.key() == _JVP]


def batch_size() -> int | None:
    """How many examples the active vmaps run at once, or None outside vmap."""
    sizes = [
        _Vmap(interpreter).batchSize() for interpreter in _interpreters() or () if interpreter.key() == _VMAP
    ]
    return math.prod(sizes) if sizes else None


def levels_with_different_draws() -> set[int]:
    """Those of the vmaps with `randomness="different"`."""
    vmaps = (_Vmap(interpreter) for interpreter in _interpreters() or () if interpreter.key() == _VMAP)
    return {vmap.level() for vmap in vmaps if vmap.randomness().name == "Different"}


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor` as each level sees it, innermost transform first and the plain tensor last."""
    yield tensor
    while is_batched(tensor) or is_tracking(tensor):
        tensor = unwrap(tensor)
        yield tensor


def unwrap_dead(tensor: Tensor) -> Tensor:
    """Strip the wrappers of exited levels. Ops do so themselves, but not from inside a new wrapper."""
    while is_tracking(tensor) and is_dead(tensor):
        tensor = unwrap(tensor)
    return tensor


def data_of(tensor: Tensor) -> Tensor:
    while is_batched(tensor) or is_tracking(tensor):
        tensor = unwrap(tensor)
    return tensor


def is_tracked(tensor: Tensor) -> bool:
    """Whether plain autograd or any live grad level is following `tensor`."""
    return any(layer.requires_grad and not (is_tracking(layer) and is_dead(layer)) for layer in layers(tensor))


def wrap_legacy(tensor: Tensor, level: int) -> Tensor:
    wrapped: Tensor = _wrap_legacy(tensor, 0, level)
    return wrapped


def unwrap_legacy(tensor: Tensor, level: int) -> Tensor:
    unwrapped: Tensor = _unwrap_legacy(tensor, level, 1, 0)
    return unwrapped


def legacy_level(tensor: Tensor) -> int:
    """No function tells, and the count of levels does not reach a device's backward thread."""
    return next(level for level in range(1, 64) if not is_legacy_batched(unwrap_legacy(tensor, level)))


def wrap_dead(tensor: Tensor) -> Tensor:
    """Wrap as a level does that has since exited."""
    try:
        return wrap_tracking(tensor, _enter_grad())
    finally:
        _exit_grad()


@contextmanager
def down_to(level: int) -> Iterator[None]:
    """Suspend the transforms inside `level`."""
    popped = [_pop_level() for _ in range(current_level() - level)]
    try:
        yield
    finally:
        for layer in reversed(popped):
            _push_level(layer)


@contextmanager
def vmaps_at(levels: dict[int, tuple[int, str]]) -> Iterator[None]:
    """Enter vmaps with these numbers, sizes and randomness. Vmaps of one example fill the gaps."""
    with ExitStack() as exits:
        for number in range(current_level() + 1, max(levels) + 1):
            _enter_vmap(*levels.get(number, (1, "same")))
            exits.callback(_exit_vmap)
        yield


def _at_jvp_level(level: int, fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` as the user's function would at that level. This runs for each saved dual, so it is flat."""
    popped = [_pop_level() for _ in range(current_level() - level)]
    grad, forward = torch.is_grad_enabled(), forward_grad_enabled()
    _set_grad(True), _set_forward_grad(True)
    try:
        with as_at_top_level():
            return fn(*args)
    finally:
        _set_grad(grad), _set_forward_grad(forward)
        for layer in reversed(popped):
            _push_level(layer)


def tangent_of(tensor: Tensor) -> Tensor | None:
    """The tangent of a jvp level's wrapper, readable while an inner level is at work."""
    with no_torch_function(), WithoutModes():
        tangent: Tensor | None = _at_jvp_level(level_of(tensor), _unpack_dual, tensor, 0).tangent
    return tangent


def with_tangent(primal: Tensor, tangent: Tensor) -> Tensor:
    with no_torch_function(), WithoutModes():
        dual: Tensor = _at_jvp_level(level_of(primal), _make_dual, primal, tangent, 0)
    return dual


def has_tangent(tensor: Tensor) -> bool:
    """Whether any jvp level has a tangent for it."""
    levels = jvp_levels()
    return any(level_of(layer) in levels and tangent_of(layer) is not None for layer in layers(tensor))


def tracked_layers(tensor: Tensor) -> Iterator[Tensor]:
    """Those of its layers, and of its tangents' layers, that a live level or plain autograd is following."""
    levels = jvp_levels()
    for layer in layers(tensor):
        if layer.requires_grad and not (is_tracking(layer) and is_dead(layer)):
            yield layer
        if level_of(layer) in levels and (tangent := tangent_of(layer)) is not None:
            yield from tracked_layers(tangent)


def primal_of(tensor: Tensor) -> Tensor:
    """Drop the tangent of the innermost jvp level alone, from under any vmaps inside that level."""
    level = jvp_levels()[-1]
    if level_of(tensor) > level and is_batched(tensor):
        return wrap_batched(primal_of(unwrap(tensor)), batch_dim(tensor), level_of(tensor))
    if level_of(tensor) != level:
        return tensor
    with no_torch_function(), down_to(level):
        primal, tangent = _unpack_dual(tensor, 0)
    return tensor if tangent is None else primal


def has_bare_tangent(tensor: Tensor) -> bool:
    """Under `forward_ad`, which has no level."""
    with no_torch_function(), down_to(0):
        return _unpack_dual(data_of(tensor), 0).tangent is not None


def vmap_levels() -> dict[int, tuple[int, str]]:
    """The size and the randomness of each."""
    vmaps = (_Vmap(interpreter) for interpreter in _interpreters() or () if interpreter.key() == _VMAP)
    return {
        interpreter.level(): (interpreter.batchSize(), interpreter.randomness().name.lower())
        for interpreter in vmaps
    }


def suspended_levels() -> Callable[[], Context]:
    """The result brings the levels that are active now back for a moment, in place of any others."""
    stack = [_pop_level() for _ in range(current_level())][::-1]
    for layer in stack:
        _push_level(layer)

    @contextmanager
    def resumed() -> Iterator[None]:
        with down_to(0):
            for layer in stack:
                _push_level(layer)
            try:
                yield
            finally:
                for _ in stack:
                    _pop_level()

    return resumed


def version_of(tensor: Tensor) -> int:
    """That of its data. A tensor from inference mode has none, and counts as never written."""
    return version(data) if kind_of(data := data_of(tensor)).versioned else 0


def vmaps_of(tensor: Tensor) -> set[int]:
    """The levels whose batch it has."""
    return {level_of(layer) for layer in layers(tensor) if is_batched(layer)}


def batch_dims_first(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Its data, with a leading dimension for each vmap that maps it, and their levels, the outermost first.

    No transform may be active.
    """
    data, levels = data_of(tensor), list[int]()
    for layer in reversed([layer for layer in layers(tensor) if is_batched(layer)]):
        data = data.movedim(len(levels) + batch_dim(layer), len(levels))
        levels.append(level_of(layer))
    return data, levels


def mapped_by(data: Tensor, levels: Sequence[int]) -> Tensor:
    """The reverse of `batch_dims_first`."""
    for level in levels:
        data = wrap_batched(data, 0, level)
    return data


@contextmanager
def restarted_levels() -> Iterator[None]:
    """The active transforms, as if they began now. One that began under `no_grad` hides ops from autograd."""
    levels, vmaps = active_levels(), vmap_levels()
    with down_to(0), ExitStack() as exits:
        for kind, level in levels:
            enter, leave = {
                "Grad": (_enter_grad, _exit_grad),
                "Jvp": (_enter_jvp, _exit_jvp),
                "Vmap": (_enter_vmap, _exit_vmap),
            }[kind]
            enter(*vmaps.get(level, ()))
            exits.callback(leave)
        yield
