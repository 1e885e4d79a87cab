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
    """Some generators, each as it was when it was added. A module stands for its global one."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, bytes]] = {}

    @classmethod
    def of_the_process(cls) -> "PythonGenerators":
        generators = cls()
        for module in filter(None, (random, sys.modules.get("numpy.random"))):
            generators.add(module)
        return generators

    def add(self, generator: Any) -> None:
        if id(generator) not in self._states:
            self._states[id(generator)] = generator, pickle.dumps(_state_of(generator))

    def moved(self) -> list[Any]:
        return [
            generator
            for generator, state in self._states.values()
            if pickle.dumps(_state_of(generator)) != state
        ]

    def rewind(self) -> bool:
        """Returns whether any had moved."""
        for generator in reversed(moved := self.moved()):
            _set_state(generator, pickle.loads(self._states[id(generator)][1]))
        return bool(moved)
