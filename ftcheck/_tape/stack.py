"""The stack of open regions, and the rules by which they share out what must be saved.

1. A saved tensor belongs to the innermost region.
2. The policy that decides on a value is that of the innermost open region that computed it.
3. A region that closes saves its inputs and its policy's choices with the region around it, just
   as an op saves its inputs. That region keeps or recomputes them by its own policy. So
   `remat(lambda x: block(block(x)))` keeps only `x`, whatever the policy on `block`.
4. The outermost region keeps them, through the user's saved-tensor hooks if there are any.
5. A `grad` inside a region runs its backward pass before the region ends. Dropping what it saves
   would gain nothing, so that stays pinned until then: `remat(grad(f))` runs each op of `f` once.
6. While a backward pass is itself recorded, the ops that run for a closed region form its backward
   region, which has the same policy. That is why `grad(grad(remat(f)))` still saves memory.
"""

import threading
import weakref

from torch import Tensor

from ftcheck._tape.memory.kept import Kept, Offloaded
from ftcheck._tape.memory.layout import covering
from ftcheck._tape.planning.budget import BudgetPlanner
from ftcheck._tape.planning.cut import choose_by_cut
from ftcheck._tape.planning.exit import recompute_missing
from ftcheck._tape.regions import InputClaim, Region
from ftcheck._tape.storages import Storages
from ftcheck._tape.tape import Value, tick
from ftcheck._torch.autograd import Hooks, running_sequence_number, top_hooks
from ftcheck._torch.dispatch import Bare, WithoutModes, no_torch_function, versioning
from ftcheck._torch.functorch import down_to
from ftcheck._torch.tensors import kind_of
from ftcheck._util.sites import Site, user_site
from ftcheck._util.trees import Flat
from ftcheck.errors import RematError
from ftcheck.policies import Budget, MinCut, Policy, save_nothing

MAX_DEPTH = 128  # each level costs Python frames in both passes, and Python allows 1,000

NO_HOOKS_INSIDE = (
    "saved-tensor hooks cannot start inside a gradient transform, where they would cut the outer levels' "
    "graphs: replace torch.utils.checkpoint with ftcheck.remat, or a model's own gradient checkpointing with "
    "ftcheck.remat_modules, and move save_on_cpu outside the transform."
)


class RegionStack:
    """The open regions, with all that one recorder and its saved-tensor hooks share."""

    def __init__(self, hooks: Hooks | None) -> None:
        self.hooks = hooks  # the user's, around the outermost region
        self.all_kept: list[weakref.ref[Kept]] = []  # since the outermost region opened
        self.rewritten: list[weakref.ref[Kept]] = []  # read from state that the region updates
        self.storages = Storages(self.all_kept)
        self.budgets: dict[Region, BudgetPlanner] = {}  # of the open regions that have one
        self.sole_pack_hook: object = None  # ours, while torch.func would forbid any other
        self._region: Region | None = None
        self._thread = threading.get_ident()

    def check_hooks(self) -> None:
        if self.sole_pack_hook is not None and (top := top_hooks()) and top[0] is not self.sole_pack_hook:
            raise RematError(f"at {user_site()}: {NO_HOOKS_INSIDE}")

    def current(self) -> Region | None:
        """The innermost open region (rule 1), once the backward regions that the engine has left are closed."""
        while (
            (region := self._region) is not None
            and region.forward is not None
            and threading.get_ident() == self._thread
            and running_sequence_number() < region.forward.first_node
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
            self.budgets[region] = BudgetPlanner(region, region.policy.limit, self.storages)
        return region

    def open_backward(self, forward: Region) -> None:
        """Rule 6: the engine is running a node of `forward`, with its own ops being recorded."""
        current = self.current()
        if (current is not None and current.forward is forward) or threading.get_ident() != self._thread:
            return
        closed: list[Region] = []
        region: Region | None = forward
        while region is not None and not region.is_open:
            closed.append(region)
            region = region.parent
        while current is not None and current.forward is not None and current.forward not in closed:
            self._close(current)
            current = self._region
        if current is not None and current.forward is not None:
            del closed[closed.index(current.forward) :]
        for region in reversed(closed):
            self._push(Region(f"backward of {region.name}", self._region, region.policy, region.verify, region))

    def close_to(self, outer: Region | None) -> None:
        """Close every region inside `outer`."""
        while self._region is not None and self._region is not outer:
            self._close(self._region)

    def apply_policy(
        self, value: Value, tensor: Tensor, region: Region, site: Site, is_saved: bool = False
    ) -> None:
        """Keep `value`, of which `tensor` is a view, if the policy in charge of it (rule 2) says so."""
        if value.node is None or value.asked is region:
            return
        while region.parent is not None and not region.ran(value.node):
            region = region.parent
        if region.policy is save_nothing or value.asked is region:
            return
        if (budget := self.budgets.get(region)) is not None:
            if budget.wants(value, is_saved):
                self._keep(value, tensor, region, site)
            return
        value.asked = region
        if region.chooses(value):
            self._keep(value, tensor, region, site)
        elif region in value.chosen_by:  # it has been given a name since
            value.drop(region)

    def _keep(self, value: Value, tensor: Tensor, region: Region, site: Site) -> None:
        if (kept := value.kept) is None:
            with versioning(True):
                counter = tensor.detach()
                kept = Kept(covering(value.layout, value.nbytes).view(counter), site, counter)
            kept.protect(tensor.untyped_storage())
            self.all_kept.append(weakref.ref(kept))
            region.chosen.append(value)
        value.keep(region, kept)

    def plan(self, region: Region, result: object) -> None:
        """If the policy is a planner, replace its guess by its choice, now that the tape is complete."""
        if isinstance(region.policy, MinCut):
            chosen = choose_by_cut(region, region.policy)
        elif (budget := self.budgets.pop(region, None)) is not None:
            chosen = budget.choose(region, Flat(result, "output").tensors)
        else:
            return
        for value, tensor in recompute_missing(region, chosen, self.storages).items():
            assert value.node is not None
            with Bare():
                self._keep(value, tensor, region, value.node.site)
                if region.parent is not None:  # so that it can be pinned
                    self.storages.track(tensor, tensor.untyped_storage(), kind_of(tensor), value)

    def _close(self, region: Region) -> None:
        self._region, region.end = region.parent, tick()
        with no_torch_function():
            self._hand_over(region)
            if region.parent is None:
                self.stop_recording()

    def _hand_over(self, region: Region) -> None:
        try:
            if region.forward is not None:
                self.plan(region, None)
            self.budgets.pop(region, None)
            if region.observer is not None:
                with Bare():
                    region.observer.closing(region)
            if region.parent is None:
                self._close_outermost(region)
            else:
                self._close_inner(region, region.parent)
        finally:
            for level, claims in region.claim_lists.items():
                for claim in claims.live() if level > region.level else ():
                    claim.pin = None  # rule 5 ends here
            region.claim_lists, region.chosen = {}, []

    def _close_inner(self, region: Region, parent: Region) -> None:
        """Rule 3."""
        if (budget := self.budgets.get(parent)) is not None:
            budget.after_inner_region(region)
        for level, claims in region.claim_lists.items():
            for value in claims.replay_inputs()[0]:
                claim = claims.inputs[value] = InputClaim(parent.claims_at(level), region, value)
                if level > parent.level and (home := self.storages.home_of(value)) is not None:
                    claim.pin = home.memory()  # rule 5
        for value in region.chosen:
            if value.kept is None:
                continue
            value.asked = parent
            if parent.policy is not save_nothing and parent.chooses(value):
                value.keep(parent, value.kept)
                parent.chosen.append(value)
            else:
                value.drop()

    def _close_outermost(self, region: Region) -> None:
        """Rule 4, for the choices that some claim depends on."""
        with Bare():
            self.storages.check_and_disarm()
        if region.chosen:
            needed = {value for claims in region.claim_lists.values() for value in claims.replay_inputs()[0]}
            for value in dict.fromkeys(region.chosen):
                if value.kept is not None and value in needed:
                    value.keep_for_good()
                    if (slot := self.storages.home_of(value)) is not None and not (slot.saved or slot.traced):
                        value.kept.expect_other_owners()
                else:
                    value.drop()

    def stop_recording(self) -> None:
        """No recorder will see the writes that follow, so what is kept must now look after itself."""
        counters = self.storages.release()
        all_kept = {kept: None for weak in self.all_kept if (kept := weak()) and not kept.is_offloaded}
        self.all_kept.clear()
        for live in all_kept:
            live.check_not_freed()
            if live.is_protected and (counters or live.awaits_versions):
                live.read_versions(counters.get(live.address, ()))
        while self.rewritten:
            if (state := self.rewritten.pop()()) and state.is_protected and not state.is_stale():
                with Bare():
                    state.snapshot()  # what this call updated, the next one will too
        if self.hooks is not None:  # rule 4
            done: dict[object, Offloaded] = {}
            with down_to(0), WithoutModes():
                for live in all_kept:
                    live.offload(self.hooks, done)
