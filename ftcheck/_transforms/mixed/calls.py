"""Let mixed mode call a function twice, and have it compute the same thing both times.

The first call notes every torch call, with its constants and the tensors that came from outside.
The second must make the same calls, and is handed those constants and tensors, whatever the
function's variables and modules hold by then.
"""

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from ftcheck._rules.routing import exact_layers
from ftcheck._torch import functorch
from ftcheck._torch.ops import is_custom
from ftcheck._torch.overrides import custom_function_call, find_mode, set_grad_enabled
from ftcheck._transforms.common import flat_result, is_array
from ftcheck._util.sites import user_site
from ftcheck._util.state import RandomState, default_generator
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError

Function = Callable[..., Any]

USE_REVERSE = 'Or use mode="reverse", with remat on the step.'
STATE_SIZE = 2**16  # constants up to this size are copied, since running statistics change unseen
_CONSTANTS = (bool, int, float, complex, str, slice, torch.dtype, torch.Size)
_GRADIENT_TRICKS = {
    "register_hook": "a tensor hook",
    "grad_fn": "the use of .grad_fn",
    "data": "the use of .data",
}


class TorchCall(NamedTuple):
    """One torch call that the first call made."""

    name: str
    grad_enabled: bool
    spec: optree.PyTreeSpec
    constants: dict[int, Any]  # by index among the arguments' leaves
    outside: dict[int, int]  # likewise: which outside tensor
    checksums: dict[int, int]  # likewise, of the arrays that are too large to copy


def refuse_changed(evidence: str) -> NoReturn:
    raise RematError(
        f'grad(mode="mixed") called fn again in the backward pass, and {evidence}. So fn depends on state '
        "that has changed since, such as a cache, a numpy array, or train() and eval(). Pass that state as "
        f"an argument. {USE_REVERSE}"
    )


def _is_small_array(leaf: Any) -> bool:
    """A numpy array or scalar."""
    return type(leaf).__module__ == "numpy" and hasattr(leaf, "ndim") and leaf.size <= STATE_SIZE


def _checksums(leaves: Sequence[Any]) -> dict[int, int]:
    arrays = {i: x.__array__() for i, x in enumerate(leaves) if is_array(x) and not _is_small_array(x)}
    return {i: zlib.crc32(x if x.flags.c_contiguous else x.tobytes()) for i, x in arrays.items()}


def name_of_call(func: Function) -> str:
    """An attribute is read through its descriptor's `__get__`."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)  # type: ignore[attr-defined]


class SwapsTensors(TorchFunctionMode):
    """A mode that puts stand-ins in place of tensors from outside."""

    keeps_mixed_mode = False  # whether it swaps the inputs of a mixed gradient's node, which is then enough


class _CallMode(SwapsTensors):
    """Active inside the gradient's level, where whatever an op makes has that level or a later one."""

    def around(self, fn: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._level = functorch.current_level()
            with self:
                result = flat_result(fn(*args, **kwargs), "output", "grad")
                return result.rebuild(show_before_wrapping(result.tensors))

        return call

    def _outside(self, leaves: list[Any]) -> list[int]:
        return [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and self._is_outside(leaf)]

    def _is_outside(self, tensor: Tensor) -> bool:
        tensor = functorch.unwrap_dead(tensor)
        level = functorch.level_of(tensor)
        if functorch.is_batched(tensor) and level >= self._level:  # or left over from an exited vmap
            return ("Vmap", level) not in functorch.active_levels()
        return level < self._level

    def _call(self, func: Function, leaves: list[Any], spec: optree.PyTreeSpec) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is set_grad_enabled:  # each `TorchCall` has the grad mode anyway
            return func(*args)
        arguments: Any = tuple(args), kwargs or {}
        return self._call(func, *optree.tree_flatten(arguments))


class FirstCall(_CallMode):
    """Notes the torch calls, and swaps each outside tensor for a stand-in that no outer level follows."""

    def __init__(self, stand_in: Callable[[Tensor], tuple[int, Tensor]], random_state: RandomState) -> None:
        super().__init__()
        self._stand_in, self._random_state = stand_in, random_state
        self.calls: list[TorchCall] = []
        self.is_opaque = False
        self.dtypes: set[torch.dtype] = set()

    def around(self, fn: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with exact_layers() as routing:
                before, routing.runs_twice = routing.runs_twice, True
                try:
                    return noted(*args, **kwargs)
                finally:
                    routing.runs_twice = before

        noted = super().around(fn)
        return call

    def _call(self, func: Function, leaves: list[Any], spec: optree.PyTreeSpec) -> Any:
        outside = {}
        for i in self._outside(leaves):
            with functorch.down_to(self._level - 1):
                outside[i], stand_in = self._stand_in(leaves[i])
            leaves[i] = functorch.wrap_tracking(stand_in, self._level)
        constants = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _CONSTANTS)}
        constants |= {i: copy.copy(leaf) for i, leaf in enumerate(leaves) if _is_small_array(leaf)}
        self.is_opaque |= is_custom(func)
        args, kwargs = spec.unflatten(leaves)
        constants = {} if func is torch.autograd.grad else constants  # its options depend on the levels
        self.calls.append(
            TorchCall(name_of_call(func), torch.is_grad_enabled(), spec, constants, outside, _checksums(leaves))
        )
        self._random_state.add_from(leaves)
        for tensor in (leaf for leaf in leaves if isinstance(leaf, Tensor)):
            self.dtypes.add(tensor.dtype)
            self._random_state.add_from(() if tensor.is_cpu else [default_generator(tensor.device)])
        _check_symmetric(func, args, kwargs)
        return func(*args, **kwargs)


def _check_symmetric(func: Function, args: Any, kwargs: Any) -> None:
    culprit = _GRADIENT_TRICKS.get(name_of_call(func))
    if func is custom_function_call:
        culprit = f"the custom Function {args[0].__name__}"
    elif kwargs.get("scale_grad_by_freq"):
        culprit = "scale_grad_by_freq"
    elif culprit and not functorch.is_tracked(args[0]):
        return
    if culprit:
        raise RematError(
            f'grad(mode="mixed") needs a symmetric Hessian, and {culprit} at {user_site()} can change the '
            f"gradient so that it has none. Write it in torch ops, with detach() if need be. {USE_REVERSE}"
        )


class SecondCall(_CallMode):
    """Checks each torch call against the first call's, and hands it the same constants and tensors."""

    def __init__(self, calls: Sequence[TorchCall], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._calls, self._tensors = iter(calls), tensors

    def _call(self, func: Function, leaves: list[Any], spec: optree.PyTreeSpec) -> Any:
        before, seen = next(self._calls, None), (name_of_call(func), torch.is_grad_enabled(), spec)
        if before is None or before[:3] != seen or [*before.outside] != self._outside(leaves):
            refuse_changed(f"it took another path, at {user_site()}")
        if _checksums(leaves) != before.checksums:
            refuse_changed(f"the array at {user_site()} had other contents")
        for i, value in (before.constants | {i: self._tensors[k] for i, k in before.outside.items()}).items():
            if isinstance(leaves[i], Tensor) != isinstance(value, Tensor):
                refuse_changed(f"it took another path, at {user_site()}")
            leaves[i] = copy.copy(value) if _is_small_array(value) else value  # a tensor may share its memory
        arguments: Any = spec.unflatten(leaves)
        return func(*arguments[0], **arguments[1])


def is_in_mixed_mode() -> bool:
    return find_mode(_CallMode) is not None


def show_before_wrapping(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Show each `SwapsTensors` the tensors that a transform is about to wrap, which would hide them."""
    tensors = [functorch.unwrap_dead(tensor) for tensor in tensors]
    if not find_mode(SwapsTensors):
        return tensors
    return list(handle_torch_function(show_before_wrapping, tensors, tensors))


def shown(arguments: Flat) -> Flat:
    """The same, for arguments whose levels are about to be read."""
    for index, tensor in zip(arguments.indices, show_before_wrapping(arguments.tensors), strict=True):
        arguments.leaves[index] = tensor
    return arguments
