"""The saved-tensor hooks: pack swaps a tensor's data for a claim, and unpack redeems it."""

import weakref
from functools import partial
from types import MethodType

import torch
from torch import Tensor

from ftcheck._engine import names
from ftcheck._engine.kept import Kept, describe, raise_modified
from ftcheck._engine.layout import checksum, layout_of
from ftcheck._engine.nest import Nest
from ftcheck._engine.peel import Load, peel
from ftcheck._engine.record import Recorder
from ftcheck._engine.regions import Region, SavedClaim
from ftcheck._engine.replay import verify
from ftcheck._engine.schedule import provide
from ftcheck._engine.sites import Site, user_site
from ftcheck._engine.tape import Ref
from ftcheck._engine.tasks import Task, current_task
from ftcheck._torch.autograd import Hooks
from ftcheck._torch.compiler import never_compile
from ftcheck._torch.dispatch import (
    Bare,
    WithoutModes,
    alias,
    innermost_mode,
    no_torch_function,
    without_transforms,
)
from ftcheck._torch.functorch import current_level, level_of
from ftcheck._torch.tensors import Kind, kind_of, version, with_counter


class Packer:
    """The pack hook. Between transposes it passes plain data on to the user's hooks."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest

    @property
    def hooks(self) -> Hooks:
        return self, _unpack

    @never_compile
    def __call__(self, tensor: Tensor) -> Load:
        return peel(tensor, self._save_data) if level_of(tensor) != -1 else self._save_data(tensor)

    def _save_data(self, tensor: Tensor) -> Load:
        region, site, kind = self.nest.current(), user_site(skip=3), kind_of(tensor)
        if not kind.dense:
            with WithoutModes(), without_transforms(), no_torch_function():
                # A node's own output leads back to the node, and holding it would be a cycle.
                held = alias(tensor) if tensor.requires_grad else tensor
            return self._keep(held, kind, region, site)
        with Bare():
            if region is not None:
                slot = self.nest.storages.find(tensor, tensor.untyped_storage())
                if slot is not None and slot.value is not None:
                    level = current_level()
                    claim = SavedClaim(region.ledger(level), tensor, layout_of(tensor, kind), slot, site)
                    if level > region.level:
                        claim.pin = slot.anchor()
                    if region.selective and slot.value.judge is not region:
                        self.nest.judge(slot.value, tensor, region, site, is_saved=True)
                    if region.verify:
                        claim.ref = Ref(slot.value, claim.layout, checksum(tensor))
                    return MethodType(_load_claim, claim)  # one object, where a partial is three
            held = alias(tensor)
        return self._keep(held, kind, region, site)

    def _keep(self, held: Tensor, kind: Kind, region: Region | None, site: Site) -> Load:
        kept = Kept(held, site, watch=held if kind.versioned else None)
        if region is not None:
            self.nest.inventory.append(weakref.ref(kept))
            if region.observer is not None:
                region.observer.saved(region, kept)
        elif self.nest.hooks is not None:
            with WithoutModes(), without_transforms():
                kept.offload(self.nest.hooks, {})
        return partial(_load_kept, kept, region)


@never_compile
def _unpack(load: Load) -> Tensor:
    if torch.is_inference_mode_enabled():  # recomputed tensors need version counters
        with torch.inference_mode(False), torch.no_grad():
            return load()
    return load()


def active_nest() -> Nest | None:
    """Found through the mode stack, which follows the engine to its threads as `threading.local` cannot."""
    mode = innermost_mode(Recorder)
    return None if mode is None else mode.nest


def _enter_backward_of(region: Region) -> Nest | None:
    if region.selective and not region.names_checked:
        names.warn_if_unseen(region)
    nest = active_nest()
    if nest is not None and torch.is_grad_enabled():
        nest.open_transpose(region)
    return nest


def _load_kept(kept: Kept, region: Region | None) -> Tensor:
    if region is not None:
        _enter_backward_of(region)
    loaded = current_task().loaded if kept.is_offloaded else {}
    kept.bring_back(loaded)
    return kept.load(loaded)


def _load_claim(claim: SavedClaim) -> Tensor:
    if version(claim.counter) != claim.version:
        raise_modified(describe(claim.layout), claim.site)
    nest, task = _enter_backward_of(claim.ledger.region), current_task()
    try:
        return _redeem(claim, task, nest)
    finally:
        task.release(claim)


def _redeem(claim: SavedClaim, task: Task, nest: Nest | None) -> Tensor:
    slot, layout = claim.slot, claim.layout
    if (anchor := claim.anchor()) is not None:
        with Bare():  # this very memory is what autograd would have held
            if isinstance(anchor, Tensor):
                return layout.view(anchor)
            return with_counter(layout.on(anchor), claim.counter)
    value, kept = slot.value, slot.kept
    if value is not None and value.node is None and claim.ref is None:
        kept = value.kept  # kept for good, and with no checksum to verify: there is nothing to schedule
    if kept is not None:
        kept.bring_back(task.loaded)
        with Bare():
            return layout.view(kept.load_storage(task.loaded))
    assert value is not None
    copy = provide(claim, task, nest.storages if nest else None)
    recording = nest is not None and nest.current() is not None
    with Bare():
        tensor = layout.view(copy.use())
        if claim.ref is not None and claim.ref.value is value:
            verify(claim.ref, tensor, claim.site)
        if nest is not None and recording and copy.is_private and value.node is not None:
            # The ops that use it are on a tape too, and must not mistake it for an input.
            storage = copy.base.untyped_storage()
            if nest.storages.peek(storage) is None:
                nest.storages.track(copy.base, storage, kind_of(copy.base), value)
        return tensor
