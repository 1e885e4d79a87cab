"""What each line of a code object can look up, from its bytecode."""

import dis
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from types import CodeType
from typing import NamedTuple

Label = tuple[bool, str]  # the name of a value, after whether it is a variable's and not an attribute's
Chain = tuple[str, ...]  # a variable and its attributes, as in `self.config`. Empty for any other expression.

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_PADDING = {"EXTENDED_ARG", "NOP"}

_UNFOLLOWED = {"ftcheck", "optree", "numpy", "sympy", "mpmath", "networkx", "typing_extensions", "torch"}
_FOLLOWED = (
    *("collections", "dataclasses", "functools", "weakref"),
    *("torch.nn", "torch.optim", "torch.distributions"),
)


@functools.cache
def is_followed(module: str) -> bool:
    """Whether what this module's code reads can depend on the user's objects."""
    package = module.partition(".")[0]
    is_generated = module.startswith("namedtuple_")  # its `__new__`
    return module.startswith(_FOLLOWED) or not (is_generated or package in _UNFOLLOWED or is_standard(package))


@functools.cache
def is_standard(package: str) -> bool:
    """A user's module may have such a name too."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (not file or file.startswith(os.path.dirname(os.__file__)))


class Line(NamedTuple):
    """The names on one line."""

    attributes: frozenset[str]  # with the words in its strings, which `getattr` or `format` could be given
    globals: frozenset[str]
    imports: frozenset[str]
    reflected: frozenset[Chain]  # the objects of which it may read any attribute
    identified: frozenset[Chain]  # those whose `id` it takes
    inspected: frozenset[Label]  # what it may do more with than append to
    stored: frozenset[str]


def _chain(instructions: Sequence[dis.Instruction]) -> Chain:
    """The chain that these start with."""
    if not instructions or not instructions[0].opname.startswith(_VARIABLES):
        return ()
    chain = (instructions[0], *takewhile(lambda each: each.opname == "LOAD_ATTR", instructions[1:]))
    return tuple(each.argval for each in chain) if isinstance(instructions[0].argval, str) else ()


def words_in(string: str) -> list[str]:
    """The attributes that it could name, as a path or as a template."""
    is_path = string.replace(".", "").isidentifier()
    return string.split(".") if is_path else re.findall(r"\.(\w+)", string) if "{" in string else []


def _arguments(instructions: Sequence[dis.Instruction]) -> list[Sequence[dis.Instruction]] | None:
    """The code of the first two arguments of a call, from what follows the callee. None if that is unclear."""
    depths = list(accumulate(dis.stack_effect(each.opcode, each.arg, jump=False) for each in instructions))
    end = next((i for i, depth in enumerate(depths) if depth <= 0), None)
    if end is None or "CALL" not in instructions[end].opname:
        return None
    first, second = (max((i + 1 for i in range(end) if depths[i] == n), default=0) for n in (1, 2))
    return [instructions[:first], instructions[first:second]]


def _reflected(instructions: Sequence[dis.Instruction]) -> Iterator[Chain]:
    for i, each in enumerate(instructions):
        if each.opname == "MATCH_CLASS" or (each.opname != "LOAD_CONST" and each.argval == "attrgetter"):
            yield ()
        elif each.opname in _ATTRIBUTES and each.argval == "__dict__":
            start = next((j for j in range(i, -1, -1) if instructions[j].opname != "LOAD_ATTR"), 0)
            yield _chain(instructions[start:i])
        elif each.opname == "LOAD_GLOBAL" and each.argval in (*_BY_NAME, "vars"):
            owner, name = _arguments(instructions[i + 1 :]) or ((), ())
            if [other.opname for other in name] != ["LOAD_CONST"]:
                yield chain if len(chain := _chain(owner)) == len(owner) else ()


def _identified(instructions: Sequence[dis.Instruction]) -> Iterator[Chain]:
    for i, each in enumerate(instructions):
        if (each.opname, each.argval) == ("LOAD_GLOBAL", "id"):
            owner, _ = _arguments(instructions[i + 1 :]) or ((), ())
            yield chain if len(chain := _chain(owner)) == len(owner) else ()


def _inspected(instructions: Sequence[dis.Instruction]) -> Iterator[Label]:
    for i, each in enumerate(instructions):
        use = [other for other in instructions[i + 1 : i + 4] if "SUBSCR" not in other.opname][:2]
        appends = use and use[0].opname in _ATTRIBUTES and use[0].argval in ("append", "extend")
        tests = [(other.opname, other.argval) for other in use[:1]] == [("LOAD_CONST", None)]
        if appends or (tests and use[-1].opname == "IS_OP") or (use and "NONE" in use[0].opname):
            continue
        if each.opname.startswith(("LOAD_ATTR", "LOAD_CONST", *_VARIABLES)):
            names = each.argval if type(each.argval) is tuple else [each.argval]
            yield from ((each.opname.startswith(_VARIABLES), name) for name in names if type(name) is str)


def _line(instructions: Sequence[dis.Instruction]) -> Line:
    def named(*opnames: str) -> frozenset[str]:
        values = (each.argval for each in instructions if each.opname in opnames)
        return frozenset(value for value in values if isinstance(value, str))

    strings, variables = named("LOAD_CONST"), named(*_GLOBALS)
    stored = named("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
    return Line(
        named(*_ATTRIBUTES).union(*map(words_in, strings)),
        variables | strings if "globals" in variables else variables,
        named("IMPORT_NAME", "IMPORT_FROM"),
        frozenset(_reflected(instructions)),
        frozenset(_identified(instructions)),
        frozenset(_inspected(instructions)),
        stored | strings if any(each.opname == "STORE_SUBSCR" for each in instructions) else stored,
    )


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType, first_line: int) -> dict[int | None, Line]:
    """By line number. `first_line` is here because code objects may compare equal without it."""
    numbers = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if instruction.opname not in _PADDING:
            lines[numbers.get(instruction.offset)].append(instruction)
    return {number: _line(instructions) for number, instructions in lines.items()}
