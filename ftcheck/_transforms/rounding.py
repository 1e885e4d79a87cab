"""Keep the gradient of a tensor that many chunks or steps share from being rounded away.

Autograd adds up a tensor's gradient in its dtype, and a sum in bfloat16 stops growing after 256 equal terms. So
when a backward pass enters a loop, hooks take such terms out, add them up in float32, and send the total along
with one of the last. That reaches closures, jitted calls and custom Functions alike.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftcheck._torch import functorch
from ftcheck._torch.autograd import after_backward, graph_task_id, next_sequence_number, running_node
from ftcheck._torch.dispatch import no_torch_function
from ftcheck._torch.nodes import Edge, cotangent_dtype, leaf_of, sequence_number
from ftcheck._util.objects import tensors_in
from ftcheck.errors import RematError

FEW = 8  # terms, whose sum loses no more than any other op's result does
HALF = torch.float16, torch.bfloat16


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Each use of a weight gets a cast of its own, so their gradients meet in the weight's dtype."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _Sum:
    """The terms that nodes send along one edge. The engine runs those nodes newest first."""

    def __init__(self) -> None:
        self.senders: list[tuple[Any, int]] = []  # each with the position of the edge
        self.hooked = 0
        # The sequence numbers of the senders that run last. Each sends all that has been held back, because the
        # next may have no gradient, and a hook cannot put one in its place.
        self.last: Sequence[int] = ()
        self.total: Tensor | None = None  # of all terms so far, in float32
        self.sent: Tensor | None = None  # as the engine has added it up
        self.is_due = False

    def take(self, number: int, term: Tensor) -> Tensor | None:
        """What the node with this sequence number is to send in place of `term`."""
        is_sparse = term.layout is not torch.strided
        if not self.last or (is_sparse and self.total is None):
            return term
        total = self.total = term.float() if self.total is None else self.total + term.float()
        self.is_due = number not in self.last and self.sent is not None
        if self.is_due:
            return None
        due = (total if self.sent is None else total - self.sent.nan_to_num(0, 0, 0)).to(term.dtype)
        self.sent = due if self.sent is None else self.sent + due
        if number == self.last[0]:
            self.total = self.sent = None
        return due.to_sparse(term.sparse_dim()) if is_sparse else due


class _Pass:
    """One backward pass through the nodes from `start` on. Only the engine holds it, as it holds nodes."""

    def __init__(self, start: int) -> None:
        self._start, self._task = start, graph_task_id()
        self._next_order = _Entrance(next_sequence_number())  # to the graph that this pass builds
        self._seen: set[Any] = set()
        self._sums, self._handles = defaultdict[Edge, _Sum](_Sum), list[Any]()
        after_backward(self._finish)

    def enter(self, first: Any) -> None:
        stack, edges = [first], set[Edge]()
        while stack:
            if (node := stack.pop()) not in self._seen and self._is_inside(node):
                self._seen.add(node)
                for position, edge in enumerate(node.next_functions):
                    if edge[0] is not None:
                        self._sums[edge].senders.append((node, position))
                        edges.add(edge)
                        stack.append(edge[0])
        for edge in edges:
            terms = self._sums[edge]
            is_crowded = len(terms.senders) > FEW
            if is_crowded and cotangent_dtype(*edge) in HALF:
                terms.last = sorted({sequence_number(node) for node, _ in terms.senders})[: FEW // 2]
                self._hook(terms)
            elif not is_crowded and torch.is_grad_enabled() and not self._is_inside(edge[0]):
                self._hook(terms)  # it only leaves the loop, but its own graph may have such sums

    def _is_inside(self, node: Any) -> bool:
        return sequence_number(node) >= self._start and leaf_of(node) is None

    def _hook(self, terms: _Sum) -> None:
        for node, position in terms.senders[terms.hooked :]:
            hook = partial(
                _on_gradients, weakref.ref(self), weakref.ref(terms), sequence_number(node), position
            )
            self._handles.append(node.register_hook(hook))
        terms.hooked = len(terms.senders)

    def send(self, terms: _Sum, number: int, term: Tensor) -> Tensor | None:
        if graph_task_id() != self._task:
            return term
        with no_torch_function():
            sent = terms.take(number, term)
        self._next_order.guard(sent)
        return sent

    def _finish(self) -> None:
        for handle in self._handles:
            handle.remove()
        is_due = any(total.is_due for total in self._sums.values())
        self._seen.clear()  # a device's thread may hold on to this pass for a moment longer
        self._sums.clear()
        if is_due:
            raise RematError(
                "many chunks or steps share a tensor in half precision, and the first of them give it no "
                "gradient, so its sum could not be taken in float32. Keep that tensor in float32, and use "
                "torch.autocast."
            )


def _on_gradients(
    owner: Any, terms: Any, number: int, position: int, gradients: Sequence[Any], _: object
) -> Any:
    if (backward := owner()) is None or gradients[position] is None:
        return None
    return (
        *gradients[:position],
        backward.send(terms(), number, gradients[position]),
        *gradients[position + 1 :],
    )


class _Entrance:
    """The hook by which each backward pass enters the nodes from the sequence number `start` on."""

    def __init__(self, start: int) -> None:
        self._start, self._passes = start, weakref.WeakValueDictionary[int, _Pass]()

    def __call__(self, _: object) -> None:
        task = graph_task_id()
        (self._passes.get(task) or self._passes.setdefault(task, _Pass(self._start))).enter(running_node())

    def guard(self, results: Any) -> None:
        with no_torch_function():
            layers = (layer for tensor in tensors_in(results) for layer in functorch.layers(tensor))
            for node in {layer.grad_fn for layer in layers if layer.grad_fn is not None}:
                if sequence_number(node) >= self._start:
                    node.register_prehook(self)


def widen_sums(results: Any, start: int, count: int) -> None:
    """For the results of a loop of `count` turns, whose first node had the sequence number `start`."""
    if count > FEW:
        _Entrance(start).guard(results)
