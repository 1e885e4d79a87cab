"""The torch function mode that routes each suspect layer to a form that is right for its nesting."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ftcheck._rules.fused import FusedResult, LayerCall
from ftcheck._rules.softmax import SOFTMAXES, softmax_call
from ftcheck._rules.table import CALLERS, LAYERS, Layer, Trust
from ftcheck._torch import functorch
from ftcheck._torch.autograd import in_dual_level
from ftcheck._torch.nodes import norm_order, sequence_number
from ftcheck._torch.overrides import body_of, find_mode
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError

Function = Callable[..., Any]

_signature = cache(inspect.signature)
_SUSPECTS = {*LAYERS, *CALLERS, *SOFTMAXES, torch.autograd.grad}
_DEFAULT_OVERRIDES = Tensor.__torch_function__.__func__, nn.Parameter.__torch_function__  # type: ignore[attr-defined]


def _overrides_functions(cls: Any) -> bool:
    return getattr(cls.__torch_function__, "__func__", cls.__torch_function__) not in _DEFAULT_OVERRIDES


class ExactLayers(TorchFunctionMode):
    """Sees the user's torch calls under a transform, and steps in for those in the table."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_levels: set[int] = set()  # those whose pullback will run once, and not under a vmap
        self._left_a_norm_fused = False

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
            or (func in SOFTMAXES and (not in_dual_level() or torch.compiler.is_dynamo_compiling()))
            or any(map(_overrides_functions, types))
        ):
            return func(*args, **kwargs)
        if func in SOFTMAXES:
            result = softmax_call(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        if func is torch.autograd.grad:
            self._check_order(args[0], args[1], kwargs)
            return func(*args, **kwargs)
        if func in CALLERS:
            with self:
                return body_of(func)(*args, **kwargs)
        return self._route(func, LAYERS[func], args, kwargs)

    def _route(self, fused: Function, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a layer in the form that the first matching rule gives.

        1. A norm, at no more than the two orders that it gets right: fused.
        2. Arguments that fit no elementary form: fused, so that torch names any mistake.
        3. Arguments on which the kernel fails even at first order: elementary.
        4. A layer that reverse mode gets right: elementary only if its tangent is differentiated.
        5. Forward mode: elementary.
        6. Arguments of which no derivative is taken: fused.
        7. A second derivative: elementary.
        8. A call that cannot be repeated, as with dropout: elementary only if plain autograd adds an order.
        9. Otherwise fused, under a `FusedResult`, since plain autograd may yet add any number of orders.
        """
        given = (*args, *kwargs.values())
        leaves = (each for arg in given for each in (arg if type(arg) in (list, tuple) else (arg,)))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        forward, depth = in_dual_level(), _depth()
        plain = torch.is_grad_enabled() and any(functorch.data_of(each).requires_grad for each in tensors)

        def run(*, elementary: bool) -> Any:
            return _elementary(fused, layer, args, kwargs) if elementary else fused(*args, **kwargs)

        if layer.trust is Trust.SECOND_ORDER and not plain and (depth < 2 or self._is_over_grad()):  # rule 1
            self._left_a_norm_fused = True
            return run(elementary=False)
        try:
            bound = _signature(layer.elementary).bind(*args, **kwargs)
        except TypeError:  # rule 2
            return run(elementary=False)
        bound.apply_defaults()
        if layer.always_fails(bound.arguments):  # rule 3
            return run(elementary=True)
        if layer.trust is Trust.REVERSE:  # rule 4
            return run(elementary=forward and (plain or depth > 1))
        if forward:  # rule 5
            return run(elementary=True)
        if not torch.is_grad_enabled() or not any(map(functorch.is_tracked, tensors)):  # rule 6
            return run(elementary=False)
        if depth > 1:  # rule 7
            return run(elementary=True)
        if (repeatable := layer.repeatable(bound.arguments)) is None:  # rule 8
            return run(elementary=plain and depth > 0)
        bound.arguments = dict(repeatable)  # rule 9
        return _with_exact_derivatives(run(elementary=False), fused, layer, bound)

    def _check_order(self, outputs: Any, inputs: Any, options: dict[str, Any]) -> None:
        """`torch.autograd.grad` adds an order that the norms could not foresee when they ran."""
        if not self._left_a_norm_fused or not options.get("create_graph"):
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
            if norm_order(node) >= (1 if nested else 2):
                raise RematError(
                    f"torch.autograd.grad at {user_site()} takes a normalization layer to third order, where "
                    "torch's derivative is wrong. Use ftcheck.grad or ftcheck.vjp there, and it will be right."
                )
            seen.add(node)
            stack += [after for after, _ in node.next_functions]

    def _is_over_grad(self) -> bool:
        """Whether the nest is `grad` or `jvp` directly over `grad`, with no vmap now or in a pullback."""
        if len(levels := functorch.active_levels()) != 2:
            return False
        (kind, outer), (_, inner) = levels
        return inner in self.grad_levels and (kind == "Jvp" or outer in self.grad_levels)


def _depth() -> int:
    """How many derivatives are being taken, besides plain autograd's."""
    kinds = [kind for kind, _ in functorch.active_levels()]
    return kinds.count("Grad") + (kinds.count("Jvp") or in_dual_level())  # forward_ad has no level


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
