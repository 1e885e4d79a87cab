"""Regions, and the claims that saved tensors have on them."""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor, UntypedStorage

from ftcheck._tape.dependencies import Dependencies
from ftcheck._tape.memory.kept import Kept
from ftcheck._tape.memory.layout import Layout
from ftcheck._tape.storages import Slot, State
from ftcheck._tape.tape import Node, Ref, Value, describe_call, tick
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import Mode, innermost_mode
from ftcheck._torch.functorch import batch_size, current_level
from ftcheck._torch.tensors import counter_of, version
from ftcheck._util.sites import Site
from ftcheck.policies import Policy, save_nothing


class Observer(Mode):
    """Is told what regions do while it is on the mode stack."""

    def named(self, storage: UntypedStorage, name: str) -> None: ...

    def saved(self, region: "Region", kept: Kept) -> None: ...

    def closing(self, region: "Region") -> None: ...

    def replayed(self, region: "Region", nodes: Sequence[Node]) -> None: ...


class Region:
    """One call of a function under `remat`, or a backward region: the backward pass of `forward`."""

    def __init__(
        self, name: str, parent: "Region | None", policy: Policy, verify: bool, forward: "Region | None" = None
    ) -> None:
        self.name, self.parent, self.policy, self.forward = name, parent, policy, forward
        self.observer: Observer | None = innermost_mode(Observer) if parent is None else parent.observer
        self.boundaries: Sequence[int] = ()  # no replay serves claims on both sides of one of these
        self.verify: bool = verify or (parent is not None and parent.verify)
        self.selective: bool = policy is not save_nothing or (parent is not None and parent.selective)
        self.depth: int = 1 if parent is None else parent.depth + 1
        self.level = current_level()
        self.batch_size = None if policy is save_nothing else batch_size()
        self.thread = threading.get_ident()
        self.first_node = next_sequence_number()
        self.start, self.end = tick(), math.inf
        self.claim_lists: dict[int, ClaimList] = {}  # by level, while the region is open
        self.chosen: list[Value] = []  # by the policy, while the region is open
        self.names_checked = False
        self.planned_order: int | None = None  # of the derivative for which `memory_budget` has made a promise
        self._held: set[object] = set()

    @property
    def is_open(self) -> bool:
        return self.end == math.inf

    def hold(self, needed: object) -> None:
        """Keep something alive for as long as this region's ops may be replayed."""
        region: Region | None = self
        while region is not None:
            region._held.add(needed)  # noqa: SLF001
            region = region.parent

    def with_forwards(self) -> Iterator["Region"]:
        """This region, the one whose backward pass it is, and so on."""
        region: Region | None = self
        while region is not None:
            yield region
            region = region.forward

    def ran(self, node: Node) -> bool:
        """Whether recomputing `node` is this region's job. The outermost has nobody to pass it to."""
        if self.parent is None or self.start <= node.order < self.end:
            return True
        return self.forward is not None and any(r.start <= node.order < r.end for r in self.with_forwards())

    def chooses(self, value: Value) -> bool:
        """Ask the policy."""
        assert value.node is not None
        keep = self.policy._by_op(value.node.op)  # noqa: SLF001
        return self.policy(describe_call(value.node, value.names, self.batch_size)) if keep is None else keep

    def claims_at(self, level: int) -> "ClaimList":
        if level not in self.claim_lists:
            self.claim_lists[level] = ClaimList(self, level)
        return self.claim_lists[level]

    def live_claims(self) -> list["Claim"]:
        return [claim for claims in self.claim_lists.values() for claim in claims.live()]


class ClaimList:
    """The claims that one level of differentiation has on one region, oldest first.

    Each level has its own backward pass, so only claims in one list are ever replayed together.
    """

    __slots__ = ("claims", "inputs", "level", "orders", "region")

    def __init__(self, region: Region, level: int) -> None:
        self.region, self.level = region, level
        self.claims: list[weakref.ref[Claim]] = []
        self.orders: list[int] = []  # of the claims, dead ones too
        self.inputs: dict[Value, Claim] = {}  # what the region around it saves on its behalf

    def live(self) -> list["Claim"]:
        return [claim for weak in self.claims if (claim := weak()) is not None]

    def replay_inputs(self) -> tuple[list[Value], list[Kept]]:
        """What a replay for the live claims starts from: values that are inputs or chosen, and constants."""
        region, family = self.region, set(self.region.with_forwards())

        def is_source(value: Value) -> bool:
            chosen = value.kept is not None or (region.parent and not family.isdisjoint(value.chosen_by))
            return bool(chosen) or value.node is None or not region.ran(value.node)

        found = Dependencies(is_source, [claim.value for claim in reversed(self.live()) if claim.value])
        return [value for value in found.sources if value.node is not None], found.constants


class Claim:
    """A promise by a region to produce a value in the backward pass."""

    __slots__ = ("__weakref__", "claim_list", "index", "order", "pin", "position", "serial", "task")

    def __init__(self, claim_list: ClaimList, order: int, position: int) -> None:
        self.claim_list, self.index = claim_list, len(claim_list.claims)
        self.serial = tick()
        self.order = order  # on the tape
        self.position = position  # in the autograd graph: the tensors that one node saves share it
        self.task = -1  # the last backward that provided for it
        self.pin: object = None  # keeps the value alive while the region is open
        claim_list.claims.append(weakref.ref(self))
        claim_list.orders.append(order)

    @property
    def value(self) -> Value | None:
        raise NotImplementedError


class InputClaim(Claim):
    """Made by an inner region, on a value that its replay starts from."""

    __slots__ = ("value",)
    value: Value

    def __init__(self, claim_list: ClaimList, inner: Region, value: Value) -> None:
        super().__init__(claim_list, inner.start, inner.first_node)
        self.value = value


class SavedClaim(Claim):
    """Made by autograd: it stands in for a saved tensor."""

    __slots__ = ("counter", "layout", "ref", "site", "slot", "version")

    def __init__(self, claim_list: ClaimList, tensor: Tensor, layout: Layout, slot: Slot, site: Site) -> None:
        super().__init__(claim_list, tick(), next_sequence_number())
        self.slot, self.layout, self.site = slot, layout, site
        self.counter, self.version = counter_of(tensor), version(tensor)
        self.ref: Ref | None = None  # with a checksum, under `verify`

    @property
    def value(self) -> Value | None:
        return self.slot.value

    def live_memory(self) -> Tensor | UntypedStorage | None:
        """The saved memory itself, if it is still alive and its changes are accounted for."""
        accounted_for = self.slot.state is State.TRACKED or self.ref is not None
        return self.slot.memory() if accounted_for and self.slot.nbytes else None
