"""The saved-tensor hooks: pack swaps a tensor's data for a claim, and unpack gets the data back."""

import warnings
import weakref
from functools import partial

import torch
from torch import Tensor, nn

from ftcheck._tape import names
from ftcheck._tape.memory.kept import Kept, raise_modified
from ftcheck._tape.memory.layout import copy_view, crc, layout_of
from ftcheck._tape.planning.budget import warn_beyond_first_order
from ftcheck._tape.record.recorder import Recorder
from ftcheck._tape.regions import Region, SavedClaim
from ftcheck._tape.replay import verify
from ftcheck._tape.schedule import provide
from ftcheck._tape.stack import RegionStack
from ftcheck._tape.tape import Ref
from ftcheck._tape.tasks import Task, current_task
from ftcheck._tape.wrappers import Load, save_wrapped
from ftcheck._torch.autograd import (
    Hooks,
    custom_function_of,
    graph_task_id,
    in_custom_backward,
    running_node,
    with_attributes,
)
from ftcheck._torch.compilers.dynamo import never_compile
from ftcheck._torch.compilers.tracing import control_flow_among
from ftcheck._torch.dispatch import (
    Bare,
    WithoutModes,
    alias,
    innermost_mode,
    is_tracing,
    no_torch_function,
    without_transforms,
)
from ftcheck._torch.functorch import current_level
from ftcheck._torch.tensors import FakeTensor, TensorKind, kind_of, version, with_counter
from ftcheck._util.sites import Site, user_site
from ftcheck._util.sizes import describe
from ftcheck.errors import RematError
from ftcheck.policies import Budget


class Packer:
    """The pack hook. Between backward regions it passes plain data on to the user's hooks."""

    def __init__(self, stack: RegionStack) -> None:
        self.stack = stack

    @property
    def hooks(self) -> Hooks:
        return self, _unpack

    @never_compile
    def __call__(self, tensor: Tensor) -> Load:
        load = save_wrapped(tensor, self._save_data)
        attributes = tensor.__dict__  # a parameter may get its first only later
        if (
            (attributes or type(tensor) is nn.Parameter)
            and type(tensor) is not FakeTensor
            and kind_of(tensor).dense
        ):
            return partial(_load_with_attributes, load, attributes, tensor.requires_grad)
        return load

    def _save_data(self, tensor: Tensor) -> Load:
        region, site, kind = self.stack.current(), user_site(skip=4), kind_of(tensor)
        if not kind.dense:
            with WithoutModes(), without_transforms(), no_torch_function():
                # A node's own output leads back to the node, and holding it would be a cycle.
                held = alias(tensor) if tensor.requires_grad else tensor
            return self._keep(held, kind, region, site)
        with Bare():
            if region is not None and (slot := self.stack.storages.claim(tensor)) and (value := slot.value):
                level = current_level()
                claim = SavedClaim(region.claims_at(level), tensor, layout_of(tensor, kind), slot, site)
                if level > region.level:
                    claim.pin = slot.memory()  # rule 5 of stack.py
                if region.selective:
                    self.stack.apply_policy(value, tensor, region, site, is_saved=True)
                if region.verify:
                    claim.ref = Ref(value, claim.layout, crc(tensor))
                return partial(_load_claim, claim)
            held = alias(tensor)
        return self._keep(held, kind, region, site)

    def _keep(self, held: Tensor, kind: TensorKind, region: Region | None, site: Site) -> Load:
        kept = Kept(held, site, counter=held if kind.versioned else None)
        if region is not None:
            self.stack.all_kept.append(weakref.ref(kept))
            if region.observer is not None:
                region.observer.saved(region, kept)
        elif self.stack.hooks is not None:
            with WithoutModes(), without_transforms():
                kept.offload(self.stack.hooks, {})
        return partial(_load_kept, kept, region)


@never_compile
def _unpack(load: Load) -> Tensor:
    if torch.is_inference_mode_enabled():  # recomputed tensors need version counters
        with torch.inference_mode(False), torch.no_grad():
            return load()
    return load()


def _load_with_attributes(load: Load, attributes: dict[str, object], requires_grad: bool) -> Tensor:
    """A custom backward may look for what was set on its input, such as a weight's own gradient buffer."""
    return with_attributes(load(), attributes, requires_grad) if in_custom_backward() else load()


def active_stack() -> RegionStack | None:
    """Found through the mode stack, which follows the engine to its threads as `threading.local` cannot."""
    mode = innermost_mode(Recorder)
    return None if mode is None else mode.stack


def _enter_backward_of(region: Region) -> RegionStack | None:
    if region.selective and not region.names_checked:
        names.warn_if_unseen(region)
    stack = active_stack()
    if torch.is_grad_enabled():
        if name := control_flow_among([getattr(custom_function_of(running_node()), "__module__", None)]):
            raise RematError(f"torch.{name} has no second derivative, or a wrong one. Use ftcheck.{name}.")
        if stack is not None:
            stack.open_backward(region)
    return stack


def _load_kept(kept: Kept, region: Region | None) -> Tensor:
    if region is not None:
        _enter_backward_of(region)
    loaded = current_task().loaded if kept.is_offloaded else {}
    kept.bring_back(loaded)
    return kept.load(loaded)


def _load_claim(claim: SavedClaim) -> Tensor:
    if version(claim.counter) != claim.version:
        raise_modified(describe(claim.layout), claim.site)
    stack, task = _enter_backward_of(claim.claim_list.region), current_task()
    if torch.is_grad_enabled():
        if stack is None and claim.claim_list.level == 0 and not is_tracing():
            _warn_of_no_saving(task)
        _check_the_plan(claim, is_recorded=stack is not None)
    try:
        tensor = _tensor_for(claim, task, stack)
        if claim.value is not None and claim.value.kept is not None and in_custom_backward():
            with Bare():  # its kernel may reuse the memory, from which a later replay starts
                return copy_view(tensor)
        return tensor
    finally:
        task.release(claim)


def _check_the_plan(claim: SavedClaim, is_recorded: bool) -> None:
    """A plan for second order needs a recorded backward pass. One for first order needs one without a graph."""
    region = claim.claim_list.region
    if region.planned_order != (1 if is_recorded else 2) or region.forward is not None:
        return
    if isinstance(region.policy, Budget) and claim.claim_list.level == region.level:
        warn_beyond_first_order(region, region.policy.limit)


def _warn_of_no_saving(task: Task) -> None:
    """A hook cannot start the recorder here: the engine puts the mode stack back after each node."""
    if not task.has_warned and graph_task_id() >= 0:
        task.has_warned = True
        warnings.warn(
            "remat saves little memory in a backward pass with create_graph=True, and so do scan, "
            "while_loop and vmap(reduce=...), which use it. Put that pass in a region, as in "
            "ftcheck.remat(lambda: torch.autograd.grad(f(x), x, create_graph=True))(), or use ftcheck.grad.",
            stacklevel=1,
        )


def _tensor_for(claim: SavedClaim, task: Task, stack: RegionStack | None) -> Tensor:
    """The saved tensor, by the first of these rules that applies.

    1. Its memory is still alive, and is the very memory that autograd would have held.
    2. Its slot is LOST, or its value is kept for good and has no checksum to verify.
    3. Its value is read or recomputed, by the rules of schedule.py. If a recorder is running, the ops that
       use the copy go on a tape too, and must find it there, or they would keep it as an input.
    """
    slot, layout = claim.slot, claim.layout
    if (memory := claim.live_memory()) is not None:  # rule 1
        with Bare():
            if isinstance(memory, Tensor):
                return layout.view(memory)
            return with_counter(layout.on(memory), claim.counter)
    value = slot.value
    kept = slot.kept if value is None else value.kept if value.node is None and claim.ref is None else None
    if kept is not None:  # rule 2
        kept.bring_back(task.loaded)
        with Bare():
            return layout.view(kept.load_storage(task.loaded))
    assert value is not None  # rule 3
    copy = provide(claim, task, stack.storages if stack else None)
    recording = stack is not None and stack.current() is not None
    is_a_fresh_result = copy.is_private and value.index >= 0  # so it is laid out as it was recorded
    if is_a_fresh_result and layout is value.layout and not (recording or claim.ref):
        return copy.use()
    with Bare():
        tensor = layout.view(copy.use())
        if claim.ref is not None and claim.ref.value is value:
            verify(claim.ref, tensor, claim.site)
        if stack is not None and recording and copy.is_private and value.node is not None:
            storage = copy.base.untyped_storage()
            if stack.storages.peek(storage) is None:
                stack.storages.track(copy.base, storage, kind_of(copy.base), value)
        return tensor
