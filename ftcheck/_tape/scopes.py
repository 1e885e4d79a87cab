"""The engine's entry points: what the transforms wrap around the user's code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from ftcheck._tape import names
from ftcheck._tape.hooks import Packer, active_stack
from ftcheck._tape.record.recorder import Recorder
from ftcheck._tape.regions import Observer, Region
from ftcheck._tape.stack import RegionStack
from ftcheck._torch.autograd import Hooks, ban_lifted, hooks_are_banned, hooks_pushed, top_hooks
from ftcheck._torch.dispatch import (
    Bare,
    active_modes,
    below_user_modes,
    innermost_mode,
    is_tracing,
    no_torch_function,
)
from ftcheck._torch.functorch import data_of
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sites import user_site
from ftcheck.errors import RematError
from ftcheck.policies import Policy

R = TypeVar("R")

_last_opened = -1


class CannotTrace(RematError):
    """Something needs values, and a tracer's tensors have none. `jit` then runs its function as it is."""

    def __init__(self, cause: str, advice: str) -> None:
        self.cause, self.advice = f"at {user_site()}, {cause}", advice
        super().__init__(f"{self.cause}, which cannot be traced. {advice}")


@contextmanager
def _overriding_ban(stack: RegionStack | None) -> Iterator[None]:
    """Turn our hooks on under a `grad` level. The recorder takes over the ban on all others."""
    if stack is None or not hooks_are_banned():
        yield
        return
    before, top = stack.sole_pack_hook, top_hooks()
    stack.sole_pack_hook = top and top[0]
    try:
        with ban_lifted():
            yield
    finally:
        stack.sole_pack_hook = before


def _stack_in_charge() -> RegionStack | None:
    top = top_hooks()
    return top[0].stack if top and isinstance(top[0], Packer) and top[0].stack is active_stack() else None


@contextmanager
def _recording() -> Iterator[RegionStack]:
    """Join the enclosing recorder, or start one if there is none or the user's hooks stand in between."""
    if (stack := _stack_in_charge()) is not None:
        yield stack
        return
    if (outer := active_stack()) is not None:
        outer.check_hooks()
    top = top_hooks()
    stack = RegionStack(top[0].stack.hooks if top and isinstance(top[0], Packer) else top)
    with below_user_modes(Recorder(stack)), hooks_pushed(Packer(stack).hooks), _overriding_ban(stack):
        yield stack


def name_of(fn: object) -> str:
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__name__)
    return str(name).rpartition("<locals>.")[2]


def run(fn: Callable[..., R], policy: Policy, verify: bool, args: Any, kwargs: Any) -> R:
    """Call `fn` in a new region."""
    global _last_opened
    if verify and is_tracing():
        raise CannotTrace("verify=True checks a replay's values", "Turn it off once it has passed.")
    with _recording() as stack:
        region = stack.open(name_of(fn), policy, verify)
        _last_opened = region.start
        try:
            result = fn(*args, **kwargs)
            stack.close_to(region)
            with no_torch_function():
                stack.plan(region, result)
            return result
        finally:
            stack.close_to(region.parent)


def current_region() -> Region | None:
    """Found through the hooks, so also from below the recorder."""
    top = top_hooks()
    return top[0].stack.current() if top and isinstance(top[0], Packer) else None


def region_opened_since(start: int) -> bool:
    """Whether one may have, on any thread, since `tick` gave `start`."""
    return _last_opened > start


@contextmanager
def recorded_backward() -> Iterator[None]:
    """Around a backward pass that an outer level will differentiate, so that it gets backward regions."""
    # On one thread, the nodes of each region run one after another.
    with _recording() as stack, torch.autograd.set_multithreading_enabled(False):
        outer = stack.current()
        try:
            yield
        finally:
            stack.close_to(outer)
            if outer is None:
                with no_torch_function():
                    stack.stop_recording()


@contextmanager
def hooks_under_a_transform(hooks: list[Hooks]) -> Iterator[None]:
    """Put hooks back inside a `grad` level. The user's own cannot take its wrappers, so they stay off."""
    with hooks_pushed(*hooks), _overriding_ban(_stack_in_charge()):
        yield


@contextmanager
def any_hooks_allowed() -> Iterator[None]:
    """While all transforms are suspended, there are no levels whose graphs a hook could cut."""
    with ExitStack() as exits:
        for stack in (recorder.stack for recorder in active_modes(Recorder)):
            exits.callback(setattr, stack, "sole_pack_hook", stack.sole_pack_hook)
            stack.sole_pack_hook = None
        exits.enter_context(ban_lifted())
        yield


@contextmanager
def replaying_once(loaded: dict[object, Tensor]) -> Iterator[None]:
    """For a graph that will take many backward passes: what they unpack stays until `loaded` is cleared."""
    if current_region() is None or (hooks := top_hooks()) is None:
        yield
        return
    pack, unpack = hooks
    once = lambda load: loaded[load] if load in loaded else loaded.setdefault(load, unpack(load))
    with hooks_pushed((pack, once)):
        yield
    loaded.clear()


def give_name(tensor: Tensor, name: str) -> None:
    names.seen.add(name)
    stack, observer, data = active_stack(), innermost_mode(Observer), data_of(tensor)
    if observer is not None and kind_of(data).dense:
        observer.named(data.untyped_storage(), name)
    if stack is None or (current := stack.current()) is None or not (current.selective or observer):
        return
    if kind_of(data).dense:
        with Bare():
            slot = stack.storages.find(data, data.untyped_storage())
            if slot is not None and slot.value is not None:
                slot.value.names |= {name}
                slot.value.asked = None
                stack.apply_policy(slot.value, data, current, user_site())
