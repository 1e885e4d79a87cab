"""`remat_modules`: turn remat on for parts of a model, in place.

Each chosen module gets a subclass of its own class, whose `forward` opens a region. Hooks, FSDP's
among them, stay outside that region, and nothing refers back to the module, so copies are independent.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from ftcheck._transforms.remat import rematerialize
from ftcheck.policies import Policy, Predicate, as_policy, save_nothing

Where = type | tuple[type, ...] | list[type] | set[type] | Callable[[str, nn.Module], bool]

_POLICY = "_ftcheck_policy"  # in the module's `__dict__`, and so in its pickles
_BASE = "_ftcheck_base"


@functools.cache
def _remat_class(cls: Any) -> Any:
    @functools.wraps(cls.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        policy = getattr(self, _POLICY, None)
        if policy is None:
            return cls.forward(self, *args, **kwargs)
        return rematerialize(cls.forward, policy, False, (self, *args), kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
    }
    if becomes := getattr(cls, "cls_to_become", None):  # a lazy module changes class at its first call
        members["cls_to_become"] = _remat_class(becomes)
    return type(cls)(cls.__name__, (cls,), {**members, _BASE: cls})


def _blank(cls: Any) -> nn.Module:
    """Where unpickling starts. Stored models name this function, so it must not move."""
    blank: nn.Module = object.__new__(_remat_class(cls))
    return blank


def _set_policy(module: nn.Module, policy: Policy | None) -> None:
    if policy is not None:
        vars(module)[_POLICY] = policy
        if not hasattr(type(module), _BASE):
            cls: Any = type(module)
            module.__class__ = _remat_class(cls)
        return
    vars(module).pop(_POLICY, None)
    if _BASE in vars(type(module)):  # otherwise another library has subclassed it since, and it stays
        module.__class__ = getattr(type(module), _BASE)


class RematHandle:
    """What `remat_modules` returns."""

    def __init__(self, before: dict[nn.Module, Policy | None]) -> None:
        self._before = before

    def remove(self) -> None:
        """Put the modules back as they were before that call."""
        while self._before:
            _set_policy(*self._before.popitem())


def _as_predicate(where: Where) -> Callable[[str, nn.Module], bool]:
    classes = tuple(where) if isinstance(where, tuple | list | set) else (where,)
    if classes and all(isinstance(each, type) for each in classes):
        # `type(module)` may be a subclass made here, and then stands for the class that the user knows.
        known = tuple(vars(each).get(_BASE, each) for each in classes)
        return lambda _, module: isinstance(module, known)
    if not callable(where) or isinstance(where, nn.Module):
        raise TypeError(
            f"remat_modules: where must be a class, a tuple of classes or a function of (name, module), "
            f"got {type(where).__name__}"
        )
    return where


def remat_modules(model: nn.Module, where: Where, *, policy: Predicate = save_nothing) -> RematHandle:
    """Apply `remat` in place to the modules of `model` that `where` picks, and return a handle.

    State-dict keys, hooks and `isinstance` are unchanged, and the model still copies and pickles.
    Applying it to a module again replaces its policy. `handle.remove()` undoes the call.

    Args:
        model: Searched as by `named_modules`, itself included.
        where: A class, several classes, or a function from a name and a module to a bool.
        policy: The policy of each region.

    >>> model = nn.Sequential(nn.TransformerEncoderLayer(8, 2), nn.Linear(8, 1))
    >>> handle = remat_modules(model, nn.TransformerEncoderLayer)
    >>> handle.remove()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"remat_modules: model must be an nn.Module, got {type(model).__name__}")
    checked, picks = as_policy(policy), _as_predicate(where)
    chosen = {name: module for name, module in model.named_modules() if picks(name, module)}
    if not chosen:
        counts = Counter(type(module).__name__ for module in model.modules())
        listing = ", ".join(f"{name} ({count})" for name, count in counts.items())
        raise ValueError(f"remat_modules: where matches no module. The model's classes are: {listing}")
    for name, module in chosen.items():
        if "forward" in vars(module) or type(module).forward is nn.Module.forward:
            problem = "has had its forward replaced" if "forward" in vars(module) else "has no forward"
            raise ValueError(
                f"remat_modules: {name or 'the model'} ({type(module).__name__}) {problem}, so remat would "
                "have no effect. Pick the modules inside it or around it."
            )
    handle = RematHandle({module: vars(module).get(_POLICY) for module in chosen.values()})
    for module in chosen.values():
        _set_policy(module, checked)
    return handle
