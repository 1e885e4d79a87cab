"""The function mode that gives the result of each nonlinear op its whole stack.

A nonlinear op that it misses would leave a wrong stack behind. So it gives way at any sign of one, and the
caller starts again with nested jvps of the whole function.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor

from ftcheck._program.call import SwapsInputs
from ftcheck._rules.routing import elementary_form
from ftcheck._rules.table import CHOICES, LAYERS
from ftcheck._torch import functorch, ops
from ftcheck._torch.autograd import forward_grad_enabled
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.dispatch import Mode, below_user_modes, no_torch_function, restore_math_bits, without_mode
from ftcheck._torch.overrides import body_of, custom_function_call
from ftcheck._transforms.mixed.calls import name_of_call
from ftcheck._transforms.taylor import rules
from ftcheck._transforms.taylor.primitives import Primitives, accepts, is_real
from ftcheck._transforms.taylor.stacks import StackKind
from ftcheck._util.trees import is_inexact

Function = Callable[..., Any]

_QUERIES = {
    "shape",
    "size",
    "dim",
    "ndim",
    "dtype",
    "device",
    "len",
    "numel",
    "detach",
    "data",
    "requires_grad",
}
_REFLECTED = {"radd", "rmul", "rmatmul", "rtruediv", "rdiv", "rpow"}
_IN_PLACE = {"iadd", "isub", "imul", "itruediv", "idiv", "ipow"}
_UNFOLLOWED = {"grad", "backward", "make_dual", "unpack_dual", "fw_primal"}
_WRITTEN_IN_PYTHON = "torch.nn.functional", "torch.functional"


class _Spelling(NamedTuple):
    """What a function's name says about it."""

    name: str  # as the tables have it
    writes: bool = False  # to its first argument
    swaps: bool = False  # its two arguments


@cache
def _spelling(name: str) -> _Spelling:
    bare = name.strip("_")
    if name.startswith("__") and bare in _IN_PLACE | _REFLECTED:
        return _Spelling(_spelling(bare[1:]).name, bare in _IN_PLACE, bare in _REFLECTED)
    bare = bare.removeprefix("special_").removeprefix("linalg_").removeprefix("fft_")
    if bare.endswith("_like") or bare.startswith("new_"):
        return _Spelling("shape")
    return _Spelling(rules.ALIASES.get(bare, bare), name.endswith("_") and not name.endswith("__"))


def _name_of(func: Any) -> str:
    """Empty for a custom op, which may have any name."""
    return "" if ops.is_custom(func) else name_of_call(getattr(func, "overloadpacket", func))


def _by_position(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The rules take an op's operands by position."""
    args, kwargs = list(args), dict(kwargs)
    is_binary = name in rules.BILINEAR or name in ("div", "pow")
    for count, keys in enumerate((("input", "self", "A"), ("other", "weight", "exponent", "mat2") * is_binary)):
        args += [kwargs.pop(key) for key in keys if key in kwargs and len(args) == count]
    return args, kwargs


class _Unseen(Mode):
    """Notices an op that reaches the dispatcher past the function mode, as those of TorchScript do."""

    has_met_one = False

    @never_compile
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        is_linear = isinstance(op, ops.Op) and (ops.is_view(op) or ops.is_query(op) or ops.reads_only_shape(op))
        with no_torch_function():
            self.has_met_one |= not is_linear and any(map(is_inexact, optree.tree_leaves(args)))  # type: ignore[arg-type]
            return op(*args, **(kwargs or {}))


class Taylor(Primitives, SwapsInputs):
    """It sends each call to a rule, to a form in simpler ops, or on to torch if it is linear."""

    def __init__(self, stacks: StackKind, rows: int) -> None:
        super().__init__(stacks, rows)
        self._unseen, self._derivatives = _Unseen(), functorch.derivative_count()
        self._within: set[Function] = set()  # the functions whose bodies or forms are running

    @contextmanager
    def entered(self) -> Iterator[None]:
        with below_user_modes(self._unseen), self:
            yield
        if self._unseen.has_met_one:
            self.give_way()

    def swap(self, tensor: Tensor) -> Tensor:
        """It sees nothing inside a program."""
        return self.give_way() if self._has_a_stack(tensor) else tensor

    @never_compile
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the graph's calls come here again when it runs
            return func(*args, **kwargs)
        name, writes, swaps = _spelling(_name_of(func))
        if name in _QUERIES:
            with without_mode(self._unseen):
                return func(*args, **kwargs)
        if self._unseen.has_met_one or functorch.current_level() < self._level:
            self.give_way()
        with without_mode(self._unseen):
            leaves: list[Any] = optree.tree_leaves((args, kwargs))  # type: ignore[arg-type]
            moving = [leaf for leaf in leaves if self._has_a_stack(leaf)]
            if moving and (functorch.derivative_count() > self._derivatives or name in _UNFOLLOWED):
                self.give_way()
            is_linear = name in rules.LINEAR or (name in rules.PIECEWISE_LINEAR and is_real(moving))
            is_linear &= not (name == "scatter" and ("reduce" in kwargs or len(args) > 4))
            if is_linear or not (moving and forward_grad_enabled()):
                return func(*args, **kwargs)
            if func is custom_function_call:  # its forward may do anything, and must run only once
                self.give_way()
            args, kwargs = _by_position(name, args, kwargs)
            if kwargs.pop("inplace", False):
                return self._in_place(func, name, args, kwargs)
            if writes:
                return self._in_place(getattr(Tensor, name, None) or getattr(F, name, None), name, args, kwargs)
            if swaps:
                func, args = getattr(torch, name), args[::-1]
            return self._nonlinear(func, name, args, kwargs)

    def _in_place(self, pure: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (callable(pure) and args and is_inexact(args[0])) or _draws(name):
            self.give_way()
        return args[0].copy_(self._nonlinear(pure, name, (args[0].clone(), *args[1:]), kwargs))

    def _nonlinear(self, func: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self._by_a_rule(name, func, args, kwargs)
        if result is NotImplemented and name in rules.FORMS and _is_solid(args):
            result = self._composed(func, rules.FORMS[name], args, kwargs)
        if result is NotImplemented and (form := _form_of(func, args, kwargs)):
            result = self._composed(func, form, (), {})
        if result is not NotImplemented:
            return result
        if _draws(name):
            self.give_way()
        return self._by_jvps(func, args, kwargs)

    def _composed(self, func: Function, form: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """In terms of other ops, which come to the mode in turn."""
        kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
        if func in self._within or not accepts(form, args, kwargs):
            return NotImplemented
        self._within.add(func)
        try:
            with self:
                return form(*args, **kwargs)
        finally:
            self._within.discard(func)


def _is_solid(args: Sequence[Any]) -> bool:
    return (
        is_real(args) and bool(args) and isinstance(args[0], Tensor) and bool(args[0].dim() and args[0].numel())
    )


def _draws(name: str) -> bool:
    """A second run of such an op would draw other numbers."""
    packet = getattr(ops.aten, name, None) if name else None
    return packet is not None and any(
        torch.Tag.nondeterministic_seeded in op.tags for op in ops.overloads(packet)
    )


def _form_of(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Function | None:
    """The call in simpler ops: the layer's elementary form, or the body of one of torch's Python functions."""
    if func in LAYERS or func in CHOICES:
        return elementary_form(func, args, kwargs)
    is_python = isinstance(func, types.FunctionType) and func.__module__ in _WRITTEN_IN_PYTHON
    return partial(body_of(func), *args, **kwargs) if is_python else None
