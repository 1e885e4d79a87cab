"""One trace, from fake inputs to a simplified graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, fx

from ftcheck._graph.lock import LOCK
from ftcheck._graph.passes import nodes
from ftcheck._graph.passes.nodes import newest
from ftcheck._graph.passes.share import share
from ftcheck._graph.passes.simplify import simplify
from ftcheck._graph.passes.statistics import widen_statistics
from ftcheck._graph.passes.zeros import fold_zeros
from ftcheck._guard.code.frames import traced_by
from ftcheck._guard.failures import Uncapturable
from ftcheck._jit.capture import blame
from ftcheck._jit.capture.checks import CheckCalls, CheckOps, out_of_sight, uses_grad
from ftcheck._jit.capture.generators import GeneratorChecks
from ftcheck._jit.capture.substitutes import Substitutes
from ftcheck._program.meta import Meta
from ftcheck._program.program import Outcome, Results
from ftcheck._rules import picks
from ftcheck._tape.scopes import CannotTrace
from ftcheck._torch.compilers import tracing
from ftcheck._torch.dispatch import Bare, below_user_modes
from ftcheck._torch.functorch import down_to
from ftcheck._torch.ops import aten
from ftcheck._util.sites import own_site
from ftcheck._util.state import no_collections
from ftcheck.errors import RematError


class Trace:
    """Its inputs are made as they are met, since most are found in the function's state while it runs."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.fakes: list[Tensor] = []
        self.inputs: list[fx.Node] = []  # one for each fake
        self.generators = GeneratorChecks(devices)
        self.calls = CheckCalls(self.fakes, self._fail)
        self.picks = picks.Picks(lambda cause: self._fail(Uncapturable(cause, picks.ADVICE)))
        self._failure: BaseException | None = None
        self._end_of_forward: fx.Node | None = None
        self._discarded: set[fx.Node] = set()

    def new_input(self, meta: Meta) -> Tensor:
        with traced_by(None), down_to(0), Bare():
            self.fakes.append(fake := meta.empty().detach())
            self.inputs.append(newest(self._graph))
            self.inputs[-1].meta[tracing.INPUT] = True
            fake.requires_grad = meta.requires_grad
        self.generators.add_device(meta.device)
        return fake

    def end_forward(self) -> None:
        self._end_of_forward = newest(self._graph)

    def discard(self, body: Callable[[], object]) -> list[fx.Node]:
        """Trace `body` but leave its ops out of the graph. Returns their nodes."""
        start, found = newest(self._graph), []
        body()
        node = newest(self._graph)
        while node is not start:
            found.append(node)
            node = node.prev
        self._discarded.update(found)
        return found

    def _fail(self, failure: BaseException) -> NoReturn:
        """The trace fails even if the function catches this, since it would not have seen it without jit."""
        failure = blame.of_torchs_control_flow() or failure
        self._failure = self._failure or failure
        raise failure

    def run(self, body: Callable[[], Outcome], is_first: bool = False) -> Outcome:
        """Only a derivative may change torch's flags, which it does to put back those of its call."""
        outcome = Outcome([])

        def checked() -> Results:
            nonlocal outcome
            self._graph = tracing.graph_being_traced()
            self._graph.call_function(aten.zeros.default, ([],))  # so that there is a newest node
            check_ops = CheckOps(self._graph, self.generators, self.picks, self._fail, is_first)
            with below_user_modes(check_ops), self.calls, Substitutes(self.picks):
                outcome = body()
            if self._failure is not None:
                raise self._failure
            self.picks.check_at_the_end(outcome.results)
            if any(fake.is_leaf and fake.grad is not None for fake in self.fakes):
                raise uses_grad()
            for result in filter(tracing.is_real, outcome.results):
                raise out_of_sight(result)
            return outcome.results

        with LOCK, no_collections(), tracing.outside_everything(), self.generators.checking():
            try:
                self.module = tracing.trace(checked)
            except CannotTrace as error:
                raise Uncapturable(error.cause, error.advice).at(own_site(error)) from error
            except Exception as error:
                failure = self._failure or (None if isinstance(error, RematError) else blame.explained(error))
                if failure is None or failure is error:
                    raise
                raise failure from error
        return outcome

    def graph(self, inputs: Sequence[fx.Node]) -> fx.Graph:
        """As a function of these inputs, which must include all that any op touches."""
        graph, new, has_ended = fx.Graph(), {}, False
        for i, node in enumerate(inputs):
            new[node] = graph.placeholder(f"input_{i}")
            new[node].meta["val"] = node.meta["val"]
        for node in self.module.graph.nodes:
            if node not in new and node not in self._discarded:
                new[node] = graph.node_copy(node, new.__getitem__)
                new[node].meta |= {nodes.AFTER_FORWARD: True} if has_ended else {}
            has_ended |= node is self._end_of_forward
        with tracing.outside_everything():  # an outer capture must not record the ops that a pass runs
            return share(simplify(fold_zeros(widen_statistics(graph))))
