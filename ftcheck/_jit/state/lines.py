"""What each line of a code object can look up, from its bytecode."""

import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

Label = tuple[bool, str]  # the name of a value, after whether it is a variable's and not an attribute's
Chain = tuple[str, ...]  # a variable and its attributes, as in `self.config`. Empty for any other expression.

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_MAKES_STRINGS = ("BINARY_OP", "BINARY_ADD", "BINARY_MODULO", "BUILD_STRING")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_PADDING = {"EXTENDED_ARG", "PUSH_NULL", "NOP"}

_UNFOLLOWED = {"ftcheck", "optree", "numpy", "sympy", "mpmath", "networkx", "typing_extensions", "torch"}
_FOLLOWED = ("collections", "dataclasses", "functools", "torch.nn", "torch.optim", "torch.distributions")


@functools.cache
def is_followed(module: str) -> bool:
    """Whether what this module's code reads can depend on the user's objects."""
    package = module.partition(".")[0]
    return module.startswith(_FOLLOWED) or not (package in _UNFOLLOWED or package in sys.stdlib_module_names)


class Line(NamedTuple):
    """The names on one line."""

    attributes: frozenset[str]  # with the strings that `getattr` could be given
    globals: frozenset[str]
    imports: frozenset[str]
    reflected: frozenset[Chain]  # the objects of which it may read any attribute
    inspected: frozenset[Label]  # what it may do more with than append to


def _chain(instructions: Sequence[dis.Instruction]) -> Chain:
    """The chain that these start with."""
    if not instructions or not instructions[0].opname.startswith(_VARIABLES):
        return ()
    chain = (instructions[0], *takewhile(lambda each: each.opname == "LOAD_ATTR", instructions[1:]))
    return tuple(each.argval for each in chain) if isinstance(instructions[0].argval, str) else ()


def _reflected(instructions: Sequence[dis.Instruction]) -> Iterator[Chain]:
    makes_strings = any(each.opname.startswith(_MAKES_STRINGS) for each in instructions)
    for i, each in enumerate(instructions):
        if each.opname == "MATCH_CLASS" or (each.opname != "LOAD_CONST" and each.argval == "attrgetter"):
            yield ()
        elif each.opname in _ATTRIBUTES and each.argval == "__dict__":
            start = next((j for j in range(i, -1, -1) if instructions[j].opname != "LOAD_ATTR"), 0)
            yield _chain(instructions[start:i])
        elif each.opname == "LOAD_GLOBAL" and each.argval in (*_BY_NAME, "vars"):
            chain = _chain(instructions[i + 1 :])
            after = [other.opname for other in instructions[i + 1 + len(chain) :]]
            if any("SUBSCR" in opname for opname in after[:2]) or not after:
                yield ()
            elif not chain or each.argval == "vars" or after[0] != "LOAD_CONST" or makes_strings:
                yield chain


def _line(instructions: Sequence[dis.Instruction]) -> Line:
    def named(*opnames: str) -> frozenset[str]:
        values = (each.argval for each in instructions if each.opname in opnames)
        return frozenset(value for value in values if isinstance(value, str))

    strings = named("LOAD_CONST")
    attributes = named(*_ATTRIBUTES) | {each for each in strings if each.isidentifier()}
    variables = named(*_GLOBALS)
    tests_for_none = any("NONE" in each.opname or each.opname == "IS_OP" for each in instructions)
    inspected: set[Label] = set()
    if not tests_for_none and attributes.isdisjoint(("append", "extend")):
        inspected = {(True, name) for name in named("LOAD_GLOBAL", "LOAD_DEREF")}
        inspected |= {(False, name) for name in named("LOAD_ATTR") | strings}
    return Line(
        attributes,
        variables | strings if "globals" in variables else variables,
        named("IMPORT_NAME", "IMPORT_FROM"),
        frozenset(_reflected(instructions)),
        frozenset(inspected),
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
