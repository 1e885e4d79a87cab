"""The torch function mode that routes each suspect layer to a form that is right for its nesting."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ftcheck._engine.sites import user_site
from ftcheck._layers.fused import FusedResult, LayerCall
from ftcheck._layers.table import CALLERS, LAYERS, Layer, Trust
from ftcheck._layers.tangents import SHORTCUTS
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level, sequence_number
from ftcheck._torch.overrides import body_of, find_mode
from ftcheck.errors import RematError

Function = Callable[..., Any]

_signature = cache(inspect.signature)
_SUSPECTS = {*LAYERS, *CALLERS, *SHORTCUTS, torch.autograd.grad}
_DEFAULT_OVERRIDES = Tensor.__torch_function__.__func__, nn.Parameter.__torch_function__  # type: ignore[attr-defined]


def _overrides_functions(cls: Any) -> bool:
    return getattr(cls.__torch_function__, "__func__", cls.__torch_function__) not in _DEFAULT_OVERRIDES


class ExactLayers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.grad_levels: set[int] = set()  # those whose pullback will run once, and not under a vmap
        self._took_shortcut = False  # whether a norm was left to torch

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func not in _SUSPECTS
            or (func in SHORTCUTS and (not in_dual_level() or torch.compiler.is_dynamo_compiling()))
            or any(map(_overrides_functions, types))
        ):
            return func(*args, **kwargs)
        if func in SHORTCUTS:
            result = SHORTCUTS[func](*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        if func is torch.autograd.grad:
            self._check_order(args[0], args[1], kwargs)
            return func(*args, **kwargs)
        if func in CALLERS:
            with self:
                return body_of(func)(*args, **kwargs)
        return self._route(func, LAYERS[func], args, kwargs)

    def _route(self, fused: Function, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        tensors = [
            each
            for arg in given
            for each in (arg if type(arg) in (list, tuple) else (arg,))
            if isinstance(each, Tensor)
        ]
        forward, depth = in_dual_level(), self._depth()
        plain = torch.is_grad_enabled() and any(functorch.data_of(each).requires_grad for each in tensors)
        if layer.trust is Trust.SECOND_ORDER and not plain and (depth < 2 or self._is_over_grad()):
            self._took_shortcut = True
            return fused(*args, **kwargs)
        try:
            bound = _signature(layer.elementary).bind(*args, **kwargs)
        except TypeError:  # an overload that has no elementary form, or a mistake that torch will name
            return fused(*args, **kwargs)
        bound.apply_defaults()

        if layer.always_fails(bound.arguments):
            return _elementary(fused, layer, args, kwargs)
        if layer.trust is Trust.REVERSE:
            suspect = forward and (plain or depth > 1)
            return _elementary(fused, layer, args, kwargs) if suspect else fused(*args, **kwargs)
        if forward:
            return _elementary(fused, layer, args, kwargs)
        if not torch.is_grad_enabled() or not any(map(functorch.is_tracked, tensors)):
            return fused(*args, **kwargs)
        repeatable = layer.repeatable(bound.arguments)
        if depth > 1 or (repeatable is None and plain and depth):
            return _elementary(fused, layer, args, kwargs)
        result = fused(*args, **kwargs)
        if repeatable is None:
            return result
        bound.arguments = dict(repeatable)
        return _with_exact_derivatives(result, fused, layer, bound)

    def _check_order(self, outputs: Any, inputs: Any, options: dict[str, Any]) -> None:
        """`torch.autograd.grad` adds an order that the norms could not foresee when they ran."""
        if not self._took_shortcut or not options.get("create_graph"):
            return
        if any(not isinstance(each, Tensor) or functorch.level_of(each) < 0 for each in (*outputs, *inputs)):
            return  # the pullback of a level that has exited, which was counted
        levels = functorch.active_levels()
        nested = sum(kind != "Vmap" for kind, _ in levels) > 1
        oldest = min(sequence_number(each.grad_fn) if each.grad_fn else -1 for each in inputs)
        stack, seen = [output.grad_fn for output in outputs], set()
        while stack:
            node = stack.pop()
            if node is None or node in seen or sequence_number(node) <= oldest:
                continue
            if re.search(r"(Layer|Batch)NormBackward" + ("" if nested else "Backward"), node.name()):
                raise RematError(
                    f"torch.autograd.grad at {user_site()} takes a normalization layer to third order, where "
                    "torch's derivative is wrong. Use ftcheck.grad or ftcheck.vjp there, and it will be right."
                )
            seen.add(node)
            stack += [after for after, _ in node.next_functions]

    def _depth(self) -> int:
        """How many derivatives are being taken, besides plain autograd's."""
        forward = in_dual_level()
        if not forward and functorch.current_level() == 1 and 1 in self.grad_levels:
            return 1  # the commonest nest, known without asking each level
        kinds = [kind for kind, _ in functorch.active_levels() if kind in ("Grad", "Jvp")]
        if forward and "Jvp" not in kinds:
            kinds.append("Jvp")  # torch.autograd.forward_ad has no level
        return len(kinds)

    def _is_over_grad(self) -> bool:
        """Whether the nest is `grad` or `jvp` directly over `grad`, with no vmap now or in a pullback."""
        if len(levels := functorch.active_levels()) != 2:
            return False
        (kind, outer), (_, inner) = levels
        return inner in self.grad_levels and (kind == "Jvp" or outer in self.grad_levels)


def _elementary(fused: Function, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = layer.elementary(*args, **kwargs)
    return fused(*args, **kwargs) if result is NotImplemented else result


def _with_exact_derivatives(
    result: Tensor, fused: Function, layer: Layer, bound: inspect.BoundArguments
) -> Any:
    tensors = {name: value for name, value in bound.arguments.items() if isinstance(value, Tensor)}
    names, signature = list(tensors), bound.signature
    others = {name: value for name, value in bound.arguments.items() if name not in tensors}

    def arguments(values: Sequence[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        filled = inspect.BoundArguments(signature, {**others, **dict(zip(names, values, strict=True))})
        return filled.args, filled.kwargs

    def run_fused(*values: Tensor) -> Any:
        args, kwargs = arguments(values)
        return fused(*args, **kwargs)

    tracked = [functorch.is_tracked(tensor) for tensor in tensors.values()]
    call = LayerCall(run_fused, lambda *values: _elementary(fused, layer, *arguments(values)), tracked)
    return FusedResult.apply(call, result, *tensors.values())


@contextmanager
def exact_layers(*, is_grad: bool = False) -> Iterator[None]:
    """Around the user's function, inside the level of a transform."""
    active = find_mode(ExactLayers)
    mode, level = active or ExactLayers(), functorch.current_level()
    if is_grad:
        mode.grad_levels.add(level)
    try:
        with nullcontext() if active else mode:
            yield
    finally:
        mode.grad_levels.discard(level)
