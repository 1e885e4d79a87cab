"""The random generators of Python and numpy, which no op shows."""

import pickle
import random
import sys
from typing import Any


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return getattr(getattr(generator, "bit_generator", generator), "state", None)


def _set_state(generator: Any, state: Any) -> None:
    if setter := getattr(generator, "setstate", None) or getattr(generator, "set_state", None):
        setter(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


class PythonGenerators:
    """The global ones as they are now, and others as they are when they are added."""

    def __init__(self) -> None:
        self._states: list[tuple[Any, bytes]] = []
        for module in filter(None, (random, sys.modules.get("numpy.random"))):
            self.add(module)

    def add(self, generator: Any) -> None:
        self._states.append((generator, pickle.dumps(_state_of(generator))))

    def rewind(self) -> bool:
        """Returns whether any had moved."""
        moved = [(each, state) for each, state in self._states if pickle.dumps(_state_of(each)) != state]
        for generator, state in reversed(moved):
            _set_state(generator, pickle.loads(state))
        return bool(moved)
