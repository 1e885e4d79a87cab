"""Let mixed mode call a function twice, and have it see the same world both times.

The first call notes each tensor that reaches an op from outside, in order. The second is handed
those tensors in that order, whatever the function's variables and modules hold by then.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from ftcheck._ambient import RandomState
from ftcheck._engine.sites import user_site
from ftcheck._layers.fused import FusedResult
from ftcheck._torch import functorch
from ftcheck._torch.autograd import forward_grad_enabled, set_forward_grad_enabled
from ftcheck._torch.overrides import custom_function_call, find_mode
from ftcheck.errors import RematError

Function = Callable[..., Any]
Use = tuple[str, int]  # a torch function, and which of the outside tensors it was given

USE_REVERSE = 'Or use mode="reverse", with remat on the step.'


def refuse_changed(evidence: str) -> NoReturn:
    raise RematError(
        f'grad(mode="mixed") called fn again in the backward pass, and {evidence}. So fn depends on state that '
        "has changed since, such as an attribute, train() or eval(), or Python's or numpy's random numbers. "
        f"Pass that state as an argument. {USE_REVERSE}"
    )


def frozen(fn: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of `fn` whose closure keeps its present bindings, such as a loop variable's."""
    copies = {} if copies is None else copies
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    if id(fn) not in copies:
        cells = tuple(copies.setdefault(id(cell), types.CellType()) for cell in fn.__closure__)
        copy = copies[id(fn)] = types.FunctionType(
            fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells
        )
        copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, fn.__dict__
        for cell, original in zip(cells, fn.__closure__, strict=True):
            with suppress(ValueError):  # the variable is not bound yet
                cell.cell_contents = frozen(original.cell_contents, copies)
    return copies[id(fn)]


class _Guide(TorchFunctionMode):
    """Active inside the gradient's level, where every tensor that an op makes has that level or a later one."""

    def watching(self, fn: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._level = functorch.current_level()
            with self:
                return fn(*args, **kwargs)

        return watched

    def _is_outside(self, tensor: Tensor) -> bool:
        tensor = functorch.unwrap_dead(tensor)
        level = functorch.level_of(tensor)
        if functorch.is_batched(tensor) and level >= self._level:  # or left over from an exited vmap
            return ("Vmap", level) not in functorch.active_levels()
        return level < self._level

    def _substitute(self, name: str, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Under another level's rules, as in a custom Function's forward, all tensors look like outside ones.
        if functorch.current_level() < self._level:
            return func(*args, **(kwargs or {}))
        leaves: list[Any]
        leaves, spec = optree.tree_flatten((args, kwargs or {}))  # type: ignore[arg-type]
        outside = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and self._is_outside(leaf)]
        for i in outside:
            leaves[i] = self._substitute(getattr(func, "__name__", ""), leaves[i])
        return self._call(func, *(spec.unflatten(leaves) if outside else (args, kwargs or {})))


class FirstCall(_Guide):
    """Collects the outside tensors, and gives the function stand-ins that no outer level follows."""

    def __init__(self, stand_in: Callable[[Tensor], tuple[int, Tensor]], random_state: RandomState) -> None:
        super().__init__()
        self._stand_in, self._random_state = stand_in, random_state
        self.uses: list[Use] = []

    def _substitute(self, name: str, tensor: Tensor) -> Tensor:
        with functorch.down_to(self._level - 1):
            index, stand_in = self._stand_in(tensor)
        self.uses.append((name, index))
        return stand_in

    def _call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_custom = func is custom_function_call and args[0] is not FusedResult
        if is_custom or func is Tensor.register_hook:
            culprit = f"the custom Function {args[0].__name__}" if is_custom else "a tensor hook"
            raise RematError(
                f'grad(mode="mixed") needs a symmetric Hessian, and {culprit} at {user_site()} can change the '
                f"gradient so that it has none. Write it in torch ops, with detach() if need be. {USE_REVERSE}"
            )
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self._random_state.add(argument)
        return func(*args, **kwargs)


class SecondCall(_Guide):
    def __init__(self, uses: Sequence[Use], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._uses: Iterator[Use] = iter(uses)
        self._tensors = tensors

    def _substitute(self, name: str, tensor: Tensor) -> Tensor:
        expected, index = next(self._uses, (None, 0))
        if expected != name:
            refuse_changed(f"it took another path, at {user_site()}")
        return self._tensors[index]

    def _call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = functorch.current_level() > self._level
        if torch.is_grad_enabled() and not (inner and functorch.started_under_no_grad(self._level)):
            return func(*args, **kwargs)
        if not forward_grad_enabled():
            return func(*args, **kwargs)
        with set_forward_grad_enabled(False):  # forward mode ignores no_grad, where reverse mode stops
            return func(*args, **kwargs)


def is_guided() -> bool:
    return find_mode(_Guide) is not None


def _announced(tensors: list[Tensor]) -> list[Tensor]:
    return tensors


def announce(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Show mixed mode the tensors that a transform is about to wrap, which would hide them."""
    tensors = [functorch.unwrap_dead(tensor) for tensor in tensors]
    return list(
        handle_torch_function(_announced, tensors, list(tensors)) if tensors and is_guided() else tensors
    )
