"""Make what a region keeps agree with its plan, as the region closes.

A planner needs the whole tape, so the forward pass can only keep a guess. What the plan wants and the
guess lacks is recomputed here. A wrong guess therefore costs time, and nothing else.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ftcheck._tape.memory.layout import copy_storage
from ftcheck._tape.regions import Region
from ftcheck._tape.replay import Replay
from ftcheck._tape.storages import Storages
from ftcheck._tape.tape import Value
from ftcheck._torch.dispatch import Bare


def recompute_missing(region: Region, chosen: Sequence[Value], storages: Storages) -> dict[Value, Tensor]:
    """Drop what was kept and not chosen. Returns tensors for what was chosen and not kept."""
    replay = Replay(storages, {}, lambda value: value.kept is not None)
    missing = [value for value in chosen if value.kept is None]
    loaded = weakref.WeakKeyDictionary[Any, Tensor]()
    with Bare():
        for value in missing:
            replay.add(value)
    replay.bring_back(loaded)
    with Bare():
        replay.load_kept(loaded)
        for value in set(region.chosen).difference(chosen):
            value.drop(region)
        replay.run(set(missing), loaded)
        if region.observer is not None:
            region.observer.replayed(region, list(replay.nodes))
        # A live storage is copied, since only the user's tensors have its version counter.
        tensors = replay.values
        return {
            value: copy_storage(tensors[value]) if value in replay.borrowed else tensors[value]
            for value in missing
        }
