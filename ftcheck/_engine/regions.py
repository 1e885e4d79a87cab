"""Regions, and the claims that saved tensors have on them."""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor, UntypedStorage

from ftcheck._engine.kept import Kept
from ftcheck._engine.layout import Layout
from ftcheck._engine.sites import Site
from ftcheck._engine.storages import Slot
from ftcheck._engine.tape import Node, Ref, Value, describe_call, tick
from ftcheck._torch.autograd import next_sequence_number
from ftcheck._torch.dispatch import Mode, innermost_mode
from ftcheck._torch.functorch import batch_size, current_level
from ftcheck._torch.tensors import counter_of, version
from ftcheck.policies import Policy, save_nothing

NO_TASK = -1


class Observer(Mode):
    """Is told what regions do while it is on the mode stack."""

    def named(self, storage: UntypedStorage, name: str) -> None: ...

    def saved(self, region: "Region", kept: Kept) -> None: ...

    def closing(self, region: "Region") -> None: ...

    def replayed(self, region: "Region", nodes: Sequence[Node]) -> None: ...


class Region:
    """One call of a function under `remat`, or the backward pass of one (its transpose)."""

    def __init__(
        self, name: str, parent: "Region | None", policy: Policy, verify: bool, source: "Region | None" = None
    ) -> None:
        self.name, self.parent, self.policy, self.source = name, parent, policy, source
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
        self.ledgers: dict[int, Ledger] = {}  # by level, while the region is open
        self.held: list[Value] = []  # what the policy chose, while the region is open
        self.names_checked = False
        self.replays_whole = False  # if the parts that its policy leaves are too small for a replay each

    @property
    def is_open(self) -> bool:
        return self.end == math.inf

    def lineage(self) -> Iterator["Region"]:
        region: Region | None = self
        while region is not None:
            yield region
            region = region.source

    def ran(self, node: Node) -> bool:
        """Whether recomputing `node` is this region's job. The outermost has nobody to pass it to."""
        if self.parent is None or self.start <= node.order < self.end:
            return True
        return self.source is not None and any(r.start <= node.order < r.end for r in self.source.lineage())

    def chooses(self, value: Value) -> bool:
        """Ask the policy."""
        assert value.node is not None
        keep = self.policy._by_op(value.node.op)  # noqa: SLF001
        return self.policy(describe_call(value.node, value.names, self.batch_size)) if keep is None else keep

    def ledger(self, level: int) -> "Ledger":
        ledger = self.ledgers.get(level)
        if ledger is None:
            ledger = self.ledgers[level] = Ledger(self, level)
        return ledger


class Ledger:
    """The claims that one level of differentiation has on one region, oldest first.

    Each level has its own backward pass, so only claims in one ledger are ever replayed together.
    """

    __slots__ = ("claims", "inputs", "level", "orders", "region")

    def __init__(self, region: Region, level: int) -> None:
        self.region, self.level = region, level
        self.claims: list[weakref.ref[Claim]] = []
        self.orders: list[int] = []  # of the claims, dead ones too
        self.inputs: dict[Value, Claim] = {}  # what the region around it saves on its behalf

    def live_claims(self) -> list["Claim"]:
        return [claim for weak in self.claims if (claim := weak()) is not None]

    def frontier(self) -> tuple[list[Value], list[Kept]]:
        """What a replay for the live claims starts from: values that are inputs or chosen, and constants."""
        region, lineage = self.region, set(self.region.lineage())
        stack = [value for claim in self.live_claims() if (value := claim.value) is not None]
        seen, values, constants = set(), [], []
        while stack:
            value = stack.pop()
            if value in seen or value.node is None:
                continue
            seen.add(value)
            chosen = value.kept is not None or (region.parent and not lineage.isdisjoint(value.savers))
            if chosen or not region.ran(value.node):
                values.append(value)
                continue
            for operand in value.node.operands:
                if type(operand) is Ref:
                    stack.append(operand.value)
                elif type(operand) is Kept:
                    constants.append(operand)
        return values, constants


class Claim:
    """A promise by a region to produce a value in the backward pass."""

    __slots__ = ("__weakref__", "index", "ledger", "order", "pin", "position", "serial", "task")

    def __init__(self, ledger: Ledger, order: int, position: int) -> None:
        self.ledger, self.index = ledger, len(ledger.claims)
        self.serial = tick()
        self.order = order  # on the tape
        self.position = position  # in the autograd graph: the tensors that one node saves share it
        self.task = NO_TASK  # the last backward that provided for it
        self.pin: object = None  # keeps the value alive while the region is open
        ledger.claims.append(weakref.ref(self))
        ledger.orders.append(order)

    @property
    def value(self) -> Value | None:
        raise NotImplementedError


class InputClaim(Claim):
    """Made by an inner region, on a value that its replay starts from."""

    __slots__ = ("value",)
    value: Value

    def __init__(self, ledger: Ledger, inner: Region, value: Value) -> None:
        super().__init__(ledger, inner.start, inner.first_node)
        self.value = value


class SavedClaim(Claim):
    """Made by autograd: it stands in for a saved tensor."""

    __slots__ = ("counter", "layout", "ref", "site", "slot", "version")

    def __init__(self, ledger: Ledger, tensor: Tensor, layout: Layout, slot: Slot, site: Site) -> None:
        Claim.__init__(self, ledger, tick(), next_sequence_number())
        self.slot, self.layout, self.site = slot, layout, site
        self.counter, self.version = counter_of(tensor), version(tensor)
        self.ref: Ref | None = None  # with a checksum, under `verify`
        slot.saved = True

    @property
    def value(self) -> Value | None:
        return self.slot.value

    def anchor(self) -> Tensor | UntypedStorage | None:
        """What keeps the saved memory itself alive, if it still is and its changes are accounted for."""
        return self.slot.anchor() if (self.slot.watched or self.ref is not None) and self.slot.nbytes else None
