"""`remat_modules`: turn remat on for parts of a model, in place."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from ftcheck._jit.jit import Backend, Jit, check_backend
from ftcheck._transforms.remat import InRegion, rematerialize
from ftcheck._util.modules import caller_of, subclass
from ftcheck.policies import Policy, Predicate, as_policy, save_nothing

Where = type | tuple[type, ...] | list[type] | set[type] | Callable[[str, nn.Module], bool]

_POLICY = "_ftcheck_policy"  # a policy or a `Jit`, in the module's `__dict__` and so in its pickles


def as_configured(forward: Any, args: Any, kwargs: Any) -> Any:
    """How a chosen module calls `forward`. Stored models name this function."""
    policy = getattr(args[0], _POLICY, None)
    if isinstance(policy, Jit):
        return policy(forward, args, kwargs)
    return forward(*args, **kwargs) if policy is None else rematerialize(forward, policy, False, args, kwargs)


def _own_class(cls: Any) -> Any:
    """The class that the user knows, where `cls` may be a subclass that was made here."""
    return cls.__base__ if caller_of(cls) is as_configured else cls


def _set_policy(module: nn.Module, policy: Policy | Jit | None) -> None:
    cls: Any = type(module)
    if policy is None:
        vars(module).pop(_POLICY, None)
        module.__class__ = _own_class(cls)  # if another library has subclassed it since, it stays
    else:
        vars(module)[_POLICY] = policy
        if as_configured not in map(caller_of, cls.__mro__):
            module.__class__ = subclass(cls, as_configured, "forward", True)


class RematHandle:
    """What `remat_modules` returns."""

    def __init__(self, before: dict[nn.Module, Policy | Jit | None]) -> None:
        self._before = before

    def remove(self) -> None:
        """Put the modules back as they were before that call."""
        while self._before:
            _set_policy(*self._before.popitem())


def _as_predicate(where: Where) -> Callable[[str, nn.Module], bool]:
    classes = tuple(where) if isinstance(where, tuple | list | set) else (where,)
    if classes and all(isinstance(cls, type) for cls in classes):
        known = tuple(map(_own_class, classes))
        return lambda _, module: isinstance(module, known)
    if not callable(where) or isinstance(where, nn.Module):
        raise TypeError(
            f"remat_modules: where must be a class, a tuple of classes or a function of (name, module), "
            f"got {type(where).__name__}"
        )
    return where


def remat_modules(
    model: nn.Module, where: Where, *, policy: Predicate = save_nothing, jit: Backend | None = None
) -> RematHandle:
    """Apply `remat` in place to the modules of `model` that `where` picks.

    State-dict keys, hooks and `isinstance` are unchanged, and the model still copies and pickles.
    Applying it to a module again replaces its policy and back end.

    Args:
        model: Searched as by `named_modules`, itself included.
        where: A class, several classes, or a function from a name and a module to a bool.
        policy: The policy of each region.
        jit: A back end for `jit`, to capture each module too. Modules that are alike share their graphs.

    Returns:
        A handle, whose `remove()` undoes the call.

    >>> model = nn.Sequential(nn.TransformerEncoderLayer(8, 2), nn.Linear(8, 1))
    >>> handle = remat_modules(model, nn.TransformerEncoderLayer)
    >>> handle.remove()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"remat_modules: model must be an nn.Module, got {type(model).__name__}")
    if jit is not None:
        check_backend(jit, "remat_modules", "jit")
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
    setting = checked if jit is None else Jit(jit, InRegion(checked, False))
    for module in chosen.values():
        _set_policy(module, setting)
    return handle
