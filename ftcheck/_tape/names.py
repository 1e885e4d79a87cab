"""Catch a `save_names` that can never match."""

import warnings

from ftcheck._tape.regions import Region
from ftcheck.policies import names_in

# One policy may serve regions that each use only some of its names, so this is not kept per region.
seen: set[str] = set()


def warn_if_unseen(region: Region) -> None:
    """Called in the backward pass, when the whole forward pass has had its chance."""
    outer: Region | None = region
    while outer is not None and outer.selective and not outer.is_open and not outer.names_checked:
        outer.names_checked = True
        if unseen := sorted(set(names_in(outer.policy)) - seen):
            warnings.warn(
                f"save_names: no value was ever given the name {', '.join(map(repr, unseen))}, so nothing is "
                f"kept for it. Name one with checkpoint_name. Names used so far: {sorted(seen)}.",
                stacklevel=1,
            )
        outer = outer.parent
