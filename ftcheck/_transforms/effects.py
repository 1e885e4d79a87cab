"""Call a function again, and keep it from changing tensors or generators that are not its own."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import UntypedStorage

from ftcheck._guard.repeats import Refuse
from ftcheck._tape.ops import rng
from ftcheck._tape.ops.opclass import classify, targets_of
from ftcheck._torch import ops
from ftcheck._torch.dispatch import Mode, no_torch_function, restore_math_bits
from ftcheck._torch.ops import aten
from ftcheck._torch.tensors import dense_tensors
from ftcheck._util.sites import Site, user_site


def refuse_draw(refuse: Refuse) -> NoReturn:
    refuse(f"draws random numbers at {user_site()}", "Draw them outside, and pass them in.")


class Repeatable(Mode):
    """Refuses, before it happens, whatever a second call would do differently or twice."""

    def __init__(self, refuse: Refuse, may_draw: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self._refuse, self._may_draw, self._own = refuse, may_draw, weakref.WeakSet[UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        op_class, kwargs = classify(op), kwargs or {}
        with no_torch_function():
            targets = dense_tensors(targets_of(op_class, args, kwargs)) if not op_class.view else ()
            if targets and ops.named_arguments(op, args, kwargs).get("training") is False:
                targets = []  # a norm's statistics
            if any(tensor.untyped_storage() not in self._own for tensor in targets):
                what = f"writes to an argument or to a tensor from outside at {user_site()}"
                self._refuse(what, "Return the new value instead.")
            if op_class.random and rng.draws(op, args, kwargs) and not self._may_draw():
                refuse_draw(self._refuse)
            output = op(*args, **kwargs)
            operands = [] if op is aten.lift_fresh.default else dense_tensors((args, kwargs))
            given = [operand.untyped_storage() for operand in operands]
            self._own.update(
                x.untyped_storage() for x in dense_tensors(output) if x.untyped_storage() not in given
            )
        return output


class NotesDraws(Mode):
    """Notes the first random op. A generator's state would also show the draws of other threads."""

    site: Site | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        restore_math_bits()
        if self.site is None and classify(op).random and rng.draws(op, args, kwargs or {}):
            self.site = user_site()
        with no_torch_function():
            return op(*args, **(kwargs or {}))
