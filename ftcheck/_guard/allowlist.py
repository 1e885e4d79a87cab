"""Follow a function, and refuse it unless all that it reads is guarded or known to be constant.

A function can get past its own lines in two ways. It can call a library's Python, which the trace sees
start. Or it can use something compiled, which it must first reach by a name, so the walk finds that.
`code/libraries.py` says what is known of either.
"""

import decimal
import gc
import io
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

from torch import Generator, Tensor

from ftcheck._guard.boxes import Box, Contents
from ftcheck._guard.code import libraries
from ftcheck._guard.code.frames import arguments_of, module_of, values_along
from ftcheck._guard.code.libraries import Known, is_followed, is_standard, is_users, known
from ftcheck._guard.code.lines import Chain, Label, Line, lines_of, words_in
from ftcheck._guard.failures import Uncapturable
from ftcheck._guard.generators import PythonGenerators
from ftcheck._guard.large import LONGEST, Lookups, can_be_replaced, is_large
from ftcheck._guard.memos import CACHED_FUNCTION, Memo
from ftcheck._guard.reads import Getter, Reads
from ftcheck._guard.signature import atom_key
from ftcheck._guard.walk import Source, Walk
from ftcheck._guard.watch import Watch
from ftcheck._util.sites import Site

_REFLECTIVE = (getattr, hasattr, vars, dir)
_WITH_PRIVATE_FIELDS = ("numpy", "string")  # their methods read attributes that no line of the user's names
_ENTROPY = "the operating system's random numbers"
_ADVICE = "Do that outside the jit, and pass in what fn needs."


class Allowlist(Watch):
    """With `guards_torch`, it also notices a patch to what torch's own layers call."""

    def __init__(
        self,
        reads: Reads,
        on_tensor: Callable[[Tensor, Source], Any],
        on_generator: Callable[[Generator], None],
        on_replaced: Callable[[Box, Contents], None],
        guards_torch: bool,
    ) -> None:
        super().__init__(Walk(reads, on_tensor, self._add_generator, on_replaced, judge=self))
        self._on_generator, self._guards_torch = on_generator, guards_torch
        self._generators = PythonGenerators()
        self._lookups: dict[int, Lookups] = {}  # these two are by the id of the real object
        self._memos: dict[int, Memo] = {}
        self._last_line: Line | None = None
        self._site: Site | None = None  # of that line
        self._has_namespaces = False

    def refuse(self, cause: str, advice: str) -> NoReturn:
        self.walk.failure = Uncapturable(cause, advice)
        raise self.walk.failure

    def _refuse_unknown(self, what: str) -> NoReturn:
        where = f" at {self._site}" if self._site else ""
        self.refuse(f"fn uses {what}{where}, which may depend on state that jit cannot guard", _ADVICE)

    def add_getter(self, getter: Getter) -> None:
        self.walk.add_getter(getter)

    def _finish(self) -> None:
        """Once the function has returned."""
        self._check_generators()
        for getter in filter(None, [memo.getter() for memo in self._memos.values()]):
            self.walk.add_getter(getter)

    # What the walk finds.

    def named(self, value: Any, label: Label, source: Source | None, has_a_name: bool) -> Any:
        cls = type(value)
        self._has_namespaces |= issubclass(cls, types.SimpleNamespace)
        if cls is types.ModuleType:
            self._use_whole(value)
        elif cls is CACHED_FUNCTION and id(value) not in self._memos:
            self._memos[id(value)] = memo = Memo(value)
            self.walk.add_result(memo.results(), f"{value.__name__}()")
        elif (name := libraries.compiled_name(value)) is not None:
            self._use_compiled(value, *name)
            if value in _REFLECTIVE and label != (True, name[1]):
                self.walk.add_reflected(object)
        elif is_large(value) and value is not sys.modules:
            return self._lookups_in(value, label[1], source is not None and can_be_replaced(value, has_a_name))
        return value

    def opaque(self, value: Any, label: Label) -> None:
        is_a_log = issubclass(type(value), io.IOBase) and (
            _is_standard_stream(value) or set(str(getattr(value, "mode", "r"))).isdisjoint("r+")
        )
        if not (is_a_log or libraries.compiled_name(value)) and libraries.has_hidden_state(type(value)):
            self._refuse_unknown(f"the {type(value).__name__} `{label[1]}`")

    def _use_compiled(self, function: Any, module: str, name: str) -> None:
        if (kind := known(module, name)) is Known.UNKNOWN:
            self._refuse_unknown(f"{module}.{name}".removeprefix("builtins."))
        if kind is Known.GETTER:
            self.add_getter(Getter(f"{name}()", function))
        if module == "decimal":  # torch.einsum uses it, by way of opt_einsum
            self.add_getter(Getter("decimal.getcontext()", _decimal_rounding))
        if module.startswith("numpy.random") and not isinstance(function, type):  # it may use the global one
            self._generators.add(sys.modules["numpy.random"])

    def _use_whole(self, module: types.ModuleType) -> None:
        """For a module that is passed around, so that no line may show what is taken from it."""
        if not is_users(name := vars(module).get("__name__", "")) and known(name, "") is Known.UNKNOWN:
            self._refuse_unknown(f"the module {name} as a value")
        if name in ("random", "numpy.random"):
            self._generators.add(module)

    def _lookups_in(self, value: Any, name: str, is_replaceable: bool) -> Any:
        if id(value) not in self._lookups:
            if type(value) in (tuple, frozenset) and all(map(atom_key, value)):
                return value
            self._lookups[id(value)] = Lookups(value, name, self)
        if not is_replaceable:
            self._lookups[id(value)].refuse()
        return self._lookups[id(value)]

    def _check_escapes(self, line: Line, frame: types.FrameType) -> None:
        """Refuse a line that could hand a `Lookups` to code that would not take it for the container."""
        for chain in line.escaping:
            values = values_along(frame, chain)
            if len(values) == len(chain) and type(values[-1]) is Lookups:
                values[-1].refuse()
            if len(values) < len(chain) - 1:  # its owner is unknown, so it may be any attribute of that name
                for key, lookups in self._lookups.items():
                    if (False, chain[-1]) in self.walk.labels[key]:
                        lookups.refuse()

    # Python's and numpy's generators, which other threads may be drawing from too.

    def _add_generator(self, generator: Any) -> None:
        if isinstance(generator, random.SystemRandom):
            self._refuse_unknown(_ENTROPY)
        (self._on_generator if isinstance(generator, Generator) else self._generators.add)(generator)

    def _check_generators(self) -> None:
        """After each line, so that to rewind takes back only what that line drew."""
        if not (moved := self._generators.moved()):
            return
        advice, line = "Draw them with torch, or pass them in as tensors.", self._last_line
        names = set() if line is None else {*line.attributes, *(chain[0] for chain in line.chains)}
        if threading.active_count() > 1 and all(names.isdisjoint(dir(generator)) for generator in moved):
            self.refuse("fn or another thread draws from a generator of Python's or numpy's", advice)
        self._generators.rewind()
        cause = "fn draws from Python's or numpy's generator, and a graph would repeat those numbers"
        self.walk.failure = Uncapturable(cause, advice)
        raise self.walk.failure

    # What the trace sees.

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._is_skipping or not _is_for_the_user(frame.f_back):
            return super()._on_call(frame, event, arg)
        module, code = module_of(frame), frame.f_code
        if code.co_name in ("write", "flush") and any(map(_is_standard_stream, arguments_of(frame)[:1])):
            return self._skip(frame)  # a notebook's is written in Python
        if is_followed(module):
            return super()._on_call(frame, event, arg)
        if (module, code.co_name) == ("os", "__getitem__"):
            environment, key = arguments_of(frame)
            self.walk.add_globals(vars(environment)["_data"], [environment.encodekey(key)])
        elif (kind := known(module, code.co_name)) is Known.GETTER and not code.co_freevars:
            function = types.FunctionType(code, frame.f_globals)
            self.add_getter(Getter(f"{code.co_name}()", function, arguments_of(frame)))
            return self._skip(frame)
        elif module == "random" and code.co_name in ("__init__", "seed") and arguments_of(frame)[1] is None:
            self._refuse_unknown(_ENTROPY)
        elif kind in (Known.UNKNOWN, Known.GETTER):
            self._refuse_unknown(f"{module}.{getattr(code, 'co_qualname', code.co_name)}")
        elif module.startswith(_WITH_PRIVATE_FIELDS) and code.co_varnames[:1] == ("self",):
            self.walk.add_reflected(type(arguments_of(frame)[0]))
        return super()._on_call(frame, event, arg)

    def _on_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._has_namespaces and (caller := frame.f_back) and caller.f_trace:
            line = lines_of(caller.f_code, caller.f_code.co_firstlineno).get(caller.f_lineno)
            if line is not None and line.compares:
                self._expose(arg)
        return super()._on_line(frame, event, arg)

    def _add(self, line: Line, frame: types.FrameType, is_torchs: bool) -> None:
        if is_users(module_of(frame)):
            self._site = Site(frame.f_code.co_filename, frame.f_lineno)
            for name in line.attributes & {"__globals__", "f_globals"}:
                self._refuse_unknown(name)
            self.walk.add_globals(frame.f_builtins, line.globals - frame.f_globals.keys())
        super()._add(line, frame, is_torchs)
        for chain in line.chains if is_torchs and self._guards_torch else ():
            if chain[0] in line.globals and chain[0] in frame.f_globals:
                self._guard_torchs(frame.f_globals, chain)

    def _guard_torchs(self, scope: dict[str, Any], chain: Chain) -> None:
        value = scope.get(chain[0])
        if callable(value) or type(value) in (types.ModuleType, bool, int):
            self.walk.add_globals(scope, chain[:1])
        if type(value) is types.ModuleType and chain[1:] and libraries.is_torchs(value.__name__):
            self._guard_torchs(vars(value), chain[1:])

    def _on_each_run(self, line: Line, frame: types.FrameType) -> None:
        """What the line reads by way of its variables, which may differ each time that it runs."""
        if is_users(module_of(frame)):
            self._check_generators()
            self._last_line = line
        for chain in line.chains:
            values = values_along(frame, chain)
            if chain[0] in line.imports and chain[0] in line.assigned & sys.modules.keys():
                self._use_whole(sys.modules[chain[0]])
            if values and is_users(module_of(frame)):
                self._on_chain(chain, values, line, frame)
            if values and line.compares and self._has_namespaces:
                self._expose(values[-1])
            if values and issubclass(type(values[0]), list | deque) and (True, chain[0]) in line.inspected:
                self.walk.reads.inspected |= self.walk.labels.get(id(values[0]), set())
            elif values and type(values[0]) is str:
                self.walk.words.update(words_in(values[0]))
        for chain in line.reflected:
            self.walk.add_reflected(class_of(chain, line, frame))
        if self._lookups:
            self._check_escapes(line, frame)

    def _on_chain(self, chain: Chain, values: list[Any], line: Line, frame: types.FrameType) -> None:
        """A library's module has too many names to enter it by the attributes of all lines."""
        for (owner, value), name in zip(pairwise(values), chain[1:], strict=False):
            if value is sys.modules:
                found = (value for other in line.chains for value in values_along(frame, other))
                self.walk.add_globals(value, {*line.attributes, *(x for x in found if type(x) is str)})
            elif type(owner) is types.ModuleType and not is_users(owner.__name__):
                self.walk.add_globals(vars(owner), [name])
        if type(last := values[-1]) is types.ModuleType and len(values) == len(chain):
            self._use_whole(last)
            names = self.walk.reads.attributes if chain in line.reflected else line.attributes
            self.walk.add_globals(vars(last), names & vars(last).keys())
        elif (compiled := libraries.compiled_name(last)) is not None:  # it may have been imported just now
            self._use_compiled(last, *compiled)
        elif len(values) < len(chain) and libraries.reads_hidden_state(type(last), chain[len(values)]):
            self._refuse_unknown(f"{type(last).__name__}.{chain[len(values)]}")

    def _expose(self, value: Any) -> None:
        """Compiled code that compares or formats it reads all attributes of the namespaces inside."""
        stack, seen = [value], set[int]()
        while stack and len(seen) < LONGEST:
            cls = type(value := stack.pop())
            if issubclass(cls, types.SimpleNamespace):
                self.walk.add_reflected(cls)
            elif issubclass(cls, tuple | list | deque | dict) and id(value) not in seen:
                seen.add(id(value))
                stack += gc.get_referents(value)


def class_of(chain: Chain, line: Line, frame: types.FrameType) -> type:
    """The class of what the chain names, or that class itself. `object` stands for every class."""
    values = values_along(frame, chain) if chain and chain[0] not in line.assigned else []
    if not values or len(values) < len(chain):
        return object
    return values[-1] if issubclass(type(values[-1]), type) else type(values[-1])


def _is_for_the_user(frame: types.FrameType | None) -> bool:
    """Whether it is followed, and is the user's or the standard library's on their behalf."""
    if frame is None or frame.f_trace is None:
        return False
    while frame is not None and is_standard(module_of(frame)):
        frame = frame.f_back
    return frame is not None and is_users(module_of(frame))


def _is_standard_stream(value: Any) -> bool:
    return any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def _decimal_rounding() -> tuple[int, str]:
    return decimal.getcontext().prec, decimal.getcontext().rounding
