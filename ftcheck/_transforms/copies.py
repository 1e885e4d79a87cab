"""A transform of a bound method copies and pickles as that method does, together with its object."""

import copy
import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_CALLER = "_ftcheck_caller"
_STATELESS = (FunctionType, BuiltinFunctionType, MethodDescriptorType)  # `copy` leaves these as they are


def global_name(function: Any) -> str | None:
    """The name by which pickle finds it, if it is a decorated function at the top of a module."""
    try:
        found = operator.attrgetter(function.__qualname__)(sys.modules[function.__module__])
    except (AttributeError, KeyError):
        return None
    return str(function.__qualname__) if found is function else None


class _Method:
    """Pickles a bound method by its function. By its name it would load as the transform that replaced it."""

    def __init__(self, method: MethodType) -> None:
        self._method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return bind, (self._method.__func__, self._method.__self__)


def bind(function: Any, instance: Any) -> MethodType:
    """Stored models name this function."""
    return MethodType(function, instance)


def apply(transform: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stored models name this function, and the transform."""
    return transform(*args, **kwargs)


class Transformed:
    """`function` is what `transform(*args, **kwargs)` made. A copy applies the transform to their copies."""

    guarded_attributes = ("function",)

    def __init__(
        self, function: Callable[..., Any], transform: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self._recipe = function, (transform, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._recipe[0].__name__}({getattr(self.function, '__qualname__', '')})"

    def _attributes(self) -> dict[str, Any]:
        """Those that the user has set."""
        own = {"function", "_recipe", *functools.WRAPPER_ASSIGNMENTS, *vars(self.function), "__wrapped__"}
        return {name: value for name, value in vars(self).items() if name not in own}

    def __copy__(self) -> "Transformed":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if global_name(self):
            return self
        copied = apply(*copy.deepcopy(self._recipe, memo))
        vars(copied).update(copy.deepcopy(self._attributes(), memo))
        return copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        transform, args, kwargs = self._recipe
        is_bound = lambda arg: type(arg) is MethodType and not isinstance(arg.__self__, type)
        args = [_Method(arg) if is_bound(arg) else arg for arg in args]
        return global_name(self) or (apply, (transform, args, kwargs), self._attributes() or None)


def function_of(fn: Any) -> Any:
    return fn.function if type(fn) is Transformed else fn


def mark_caller(wrapper: F, inner: Any, caller: object) -> F:
    """Note that `wrapper` does nothing but hand `inner` to `caller`."""
    vars(wrapper)[_CALLER] = wrapper.__wrapped__, inner, caller  # type: ignore[attr-defined]
    return wrapper


def split_caller(fn: Any, cls: type[T]) -> tuple[Any, T | None]:
    """The function inside `fn` and its caller, if that is of this class. Otherwise `fn` and None."""
    function = function_of(fn)
    wrapped, inner, caller = (
        vars(function).get(_CALLER, (None,) * 3) if type(function) is FunctionType else (None,) * 3
    )
    is_its_own = (
        isinstance(caller, cls) and function.__wrapped__ is wrapped
    )  # `functools.wraps` copies the mark
    return (inner, caller) if is_its_own else (fn, None)


def copyable(transform: F) -> F:
    """For a transform that returns a function, which `copy` and `pickle` would not look into."""

    @functools.wraps(transform)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = transform(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or type(result) is not FunctionType:
            return result
        given = (*args[:2], kwargs.get("fn"))
        has_state = any(callable(arg) and type(arg) not in _STATELESS for arg in given)
        return Transformed(result, checked, args, kwargs) if has_state else result

    return checked  # type: ignore[return-value]
