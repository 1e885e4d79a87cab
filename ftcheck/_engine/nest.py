"""The stack of open regions, and the rules by which they share out what must be saved.

1. A saved tensor belongs to the innermost region.
2. A value is judged by the policy of the innermost open region that computed it.
3. A region that closes saves its inputs and its policy's choices with the region around it, just
   as an op saves its inputs. That region keeps or recomputes them by its own policy.
4. The outermost region keeps them, through the user's saved-tensor hooks if there are any.
5. A `grad` inside a region runs its backward pass before the region ends. Dropping what it saves
   would gain nothing, so that stays pinned until then.
6. While a backward pass is itself recorded, the ops that run for a closed region form its
   transpose, which is a region with the same policy.
"""

import threading
import weakref

from torch import Tensor

from ftcheck._engine.kept import Kept, Offloaded
from ftcheck._engine.layout import covering
from ftcheck._engine.planners import BudgetWatch, choose_by_cut, recompute_missing
from ftcheck._engine.regions import InputClaim, Region
from ftcheck._engine.sites import Site, user_site
from ftcheck._engine.storages import Storages
from ftcheck._engine.tape import Value, tick
from ftcheck._planning.policies import Budget, MinCut
from ftcheck._torch.autograd import Hooks, running_sequence_number, top_hooks
from ftcheck._torch.dispatch import Bare, WithoutModes, no_torch_function, versioning
from ftcheck._torch.functorch import down_to
from ftcheck._torch.tensors import kind_of
from ftcheck._tree import Flat
from ftcheck.errors import RematError
from ftcheck.policies import Policy, save_nothing

MAX_DEPTH = 128  # each level costs Python frames in both passes, and Python allows 1,000
_SMALL_REGION_BYTES = 2**16

NO_HOOKS_INSIDE = (
    "saved-tensor hooks cannot start inside a gradient transform, where they would cut the outer levels' "
    "graphs: replace torch.utils.checkpoint with ftcheck.remat, or a model's own gradient checkpointing with "
    "ftcheck.remat_modules, and move save_on_cpu outside the transform."
)


class Nest:
    def __init__(self, hooks: Hooks | None) -> None:
        self.hooks = hooks  # the user's, around the outermost region
        self.inventory: list[weakref.ref[Kept]] = []  # all that was kept since the outermost opened
        self.rewritten: list[weakref.ref[Kept]] = []  # read from state that the region updates
        self.storages = Storages(self.inventory)
        self.watches: dict[Region, BudgetWatch] = {}  # of the open regions that have a budget
        self.sole_pack_hook: object = None  # ours, while torch.func would forbid any other
        self._region: Region | None = None
        self._thread = threading.get_ident()

    def check_hooks(self) -> None:
        if self.sole_pack_hook is not None and (top := top_hooks()) and top[0] is not self.sole_pack_hook:
            raise RematError(f"at {user_site()}: {NO_HOOKS_INSIDE}")

    def current(self) -> Region | None:
        """The innermost open region, once any transposes that the engine has left are closed."""
        while (
            (region := self._region) is not None
            and region.source is not None
            and threading.get_ident() == self._thread
            and running_sequence_number() < region.source.first_node
        ):
            self._close(region)
        return region

    def open(self, name: str, policy: Policy, verify: bool) -> Region:
        parent = self.current()
        if parent is not None and parent.depth >= MAX_DEPTH:
            raise RematError(
                f"remat is nested more than {MAX_DEPTH} deep. For a long recurrence, use ftcheck.scan."
            )
        return self._push(Region(name, parent, policy, verify))

    def _push(self, region: Region) -> Region:
        self._region = region
        if isinstance(region.policy, Budget):
            self.watches[region] = BudgetWatch(region, region.policy.limit, self.storages)
        return region

    def open_transpose(self, source: Region) -> None:
        """Note that the engine is running a node of `source`, with its own ops being recorded."""
        current = self.current()
        if (current is not None and current.source is source) or threading.get_ident() != self._thread:
            return
        closed: list[Region] = []
        region: Region | None = source
        while region is not None and not region.is_open:
            closed.append(region)
            region = region.parent
        while current is not None and current.source is not None and current.source not in closed:
            self._close(current)
            current = self._region
        if current is not None and current.source is not None:
            del closed[closed.index(current.source) :]
        for region in reversed(closed):
            self._push(Region(f"backward of {region.name}", self._region, region.policy, region.verify, region))

    def close_to(self, outer: Region | None) -> None:
        """Close every region inside `outer`."""
        while self._region is not None and self._region is not outer:
            self._close(self._region)

    def judge(self, value: Value, tensor: Tensor, region: Region, site: Site, is_saved: bool = False) -> None:
        """Keep `value`, of which `tensor` is a view, if the policy in charge of it says so."""
        if value.node is None:
            return
        while region.parent is not None and not region.ran(value.node):
            region = region.parent
        if region.policy is save_nothing or value.judge is region:
            return
        if (watch := self.watches.get(region)) is not None:
            if watch.wants(value, is_saved):
                self._hold(value, tensor, region, site)
            return
        value.judge = region
        if region.chooses(value):
            self._hold(value, tensor, region, site)
        elif region in value.savers:  # it has been given a name since
            value.savers, value.kept = (), None

    def _hold(self, value: Value, tensor: Tensor, region: Region, site: Site) -> None:
        if region not in value.savers:
            value.savers += (region,)
        if value.kept is None:
            value.kept = self._keep_storage(value, tensor, site)
            region.held.append(value)

    def plan(self, region: Region, result: object) -> None:
        """If the policy is a planner, replace its guess by its choice, now that the tape is complete."""
        if isinstance(region.policy, MinCut):
            chosen = choose_by_cut(region, region.policy)
        elif (watch := self.watches.pop(region, None)) is not None:
            chosen = watch.choose(region, Flat(result, "output").tensors)
        else:
            return
        for value, tensor in recompute_missing(region, chosen, self.storages).items():
            assert value.node is not None
            with Bare():
                self._hold(value, tensor, region, value.node.site)
                if region.parent is not None:  # so that it can be pinned
                    self.storages.track(tensor, tensor.untyped_storage(), kind_of(tensor), value)

    def _keep_storage(self, value: Value, tensor: Tensor, site: Site) -> Kept:
        with versioning(True):
            watch = tensor.detach()
            kept = Kept(covering(value.layout, value.nbytes).view(watch), site, watch)
        kept.shield(tensor.untyped_storage())
        self.inventory.append(weakref.ref(kept))
        return kept

    def _close(self, region: Region) -> None:
        self._region, region.end = region.parent, tick()
        with no_torch_function():
            self._hand_over(region)
            if region.parent is None:
                self.settle()

    def _hand_over(self, region: Region) -> None:
        try:
            if region.source is not None:
                self.plan(region, None)
            self.watches.pop(region, None)
            if region.observer is not None:
                with Bare():
                    region.observer.closing(region)
            if region.parent is None:
                self._close_outermost(region)
            else:
                self._close_inner(region, region.parent)
        finally:
            for ledger in region.ledgers.values():
                if ledger.level > region.level:
                    for claim in ledger.live_claims():
                        claim.pin = None
            region.ledgers, region.held = {}, []

    def _close_inner(self, region: Region, parent: Region) -> None:
        if (watch := self.watches.get(parent)) is not None:
            watch.after_inner_region(region)
        for level, ledger in region.ledgers.items():
            for value in ledger.frontier()[0]:
                claim = ledger.inputs[value] = InputClaim(parent.ledger(level), region, value)
                if level > parent.level and (home := self.storages.home_of(value)) is not None:
                    claim.pin = home.anchor()
        for value in region.held:
            if value.kept is None:
                continue
            value.judge = parent
            if parent.policy is not save_nothing and parent.chooses(value):
                value.savers += (parent,)
                parent.held.append(value)
            else:
                value.kept = None

    def _close_outermost(self, region: Region) -> None:
        with Bare():
            self.storages.check_and_disarm()
        if region.held:
            region.replays_whole = self.storages.made_bytes <= _SMALL_REGION_BYTES and not isinstance(
                region.policy, Budget
            )
            needed = {value for ledger in region.ledgers.values() for value in ledger.frontier()[0]}
            for value in region.held:
                if value.kept is not None and value in needed:
                    value.node = None  # frees the tape behind it
                else:
                    value.kept = None

    def settle(self) -> None:
        """Stop watching. Whatever the tape still holds must now look after itself."""
        counters = self.storages.forget()
        kept = {each: None for weak in self.inventory if (each := weak()) and not each.is_offloaded}
        self.inventory.clear()
        for each in kept:
            each.check_not_freed()
            if each.is_shielded and (counters or each.is_expecting):
                each.stamp(counters.get(each.address, ()))
        while self.rewritten:
            if (state := self.rewritten.pop()()) and state.is_shielded and not state.is_stale():
                with Bare():
                    state.snapshot()  # what this call updated, the next one will too
        if self.hooks is not None:
            done: dict[object, Offloaded] = {}
            with down_to(0), WithoutModes():
                for each in kept:
                    each.offload(self.hooks, done)
