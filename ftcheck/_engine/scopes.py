"""The engine's entry points: what the transforms wrap around the user's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._engine import names
from ftcheck._engine.hooks import Packer, active_nest
from ftcheck._engine.nest import Nest
from ftcheck._engine.record import Recorder
from ftcheck._engine.regions import Observer
from ftcheck._engine.sites import user_site
from ftcheck._engine.tape import tick
from ftcheck._torch.autograd import Hooks, ban_lifted, hooks_are_banned, hooks_pushed, top_hooks
from ftcheck._torch.dispatch import Bare, below_user_modes, innermost_mode, no_torch_function
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import kind_of
from ftcheck.policies import Policy

R = TypeVar("R")

_last_opened = -1


@contextmanager
def _overriding_ban(nest: Nest) -> Iterator[None]:
    """Turn our hooks on under a `grad` level. The recorder takes over the ban on all others."""
    before = nest.sole_pack_hook
    if (top := top_hooks()) is not None:
        nest.sole_pack_hook = top[0]
    try:
        with ban_lifted():
            yield
    finally:
        nest.sole_pack_hook = before


def _nest_in_charge() -> Nest | None:
    top = top_hooks()
    return top[0].nest if top and isinstance(top[0], Packer) and top[0].nest is active_nest() else None


@contextmanager
def _recording() -> Iterator[Nest]:
    """Join the enclosing recorder, or start one if there is none or the user's hooks stand in between."""
    if (nest := _nest_in_charge()) is not None:
        yield nest
        return
    if (outer := active_nest()) is not None:
        outer.check_hooks()
    top = top_hooks()
    nest = Nest(top[0].nest.hooks if top and isinstance(top[0], Packer) else top)
    with (
        below_user_modes(Recorder(nest)),
        hooks_pushed(Packer(nest).hooks),
        _overriding_ban(nest) if hooks_are_banned() else nullcontext(),
    ):
        yield nest


def _name_of(fn: object) -> str:
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__name__)
    return str(name).rpartition("<locals>.")[2]


def run(fn: Callable[..., R], policy: Policy, verify: bool, args: Any, kwargs: Any) -> R:
    """Call `fn` in a new region."""
    global _last_opened
    with _recording() as nest:
        region = nest.open(_name_of(fn), policy, verify)
        _last_opened = region.start
        try:
            result = fn(*args, **kwargs)
            nest.close_to(region)
            with no_torch_function():
                nest.plan(region, result)
            return result
        finally:
            nest.close_to(region.parent)


class RegionWatch:
    """Tells whether a region may have opened since the watch was made."""

    def __init__(self) -> None:
        self._start = tick()

    def saw_one(self) -> bool:
        return _last_opened > self._start


@contextmanager
def recorded_backward() -> Iterator[None]:
    """Around a backward pass that an outer level will differentiate, so that regions get transposes."""
    # On one thread, the nodes of each region run one after another.
    with _recording() as nest, torch.autograd.set_multithreading_enabled(False):
        outer = nest.current()
        try:
            yield
        finally:
            nest.close_to(outer)
            if outer is None:
                with no_torch_function():
                    nest.settle()


@contextmanager
def hooks_under_a_transform(stack: list[Hooks]) -> Iterator[None]:
    """Put hooks back inside a `grad` level. The user's own cannot take its wrappers, so they stay off."""
    with hooks_pushed(*stack):
        nest = _nest_in_charge()
        with _overriding_ban(nest) if nest is not None and hooks_are_banned() else nullcontext():
            yield


def give_name(tensor: Tensor, name: str) -> None:
    names.seen.add(name)
    nest, observer, data = active_nest(), innermost_mode(Observer), data_of(tensor)
    if observer is not None and kind_of(data).dense:
        observer.named(data.untyped_storage(), name)
    if nest is None or (current := nest.current()) is None or not (current.selective or observer):
        return
    if kind_of(data).dense:
        with Bare():
            slot = nest.storages.find(data, data.untyped_storage())
            if slot is not None and slot.value is not None:
                slot.value.names |= {name}
                slot.value.judge = None
                nest.judge(slot.value, data, current, user_site())
