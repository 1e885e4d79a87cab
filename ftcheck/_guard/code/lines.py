"""What each line of a code object can look up."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from types import CodeType
from typing import NamedTuple

from ftcheck._guard.code.instructions import Instruction, Kind, instructions_of

Label = tuple[bool, str]  # the name of a value, after whether it is a variable's and not an attribute's
Chain = tuple[str, ...]  # a variable and its attributes, as in `self.config`. Empty for any other expression.

_VARIABLES = (Kind.VARIABLE, Kind.GLOBAL)
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}  # their first argument is the owner
_ANY_OWNER = {"attrgetter", "methodcaller", "getmembers"}
# The known functions and methods that compare or format their arguments.
_COMPARES = {"str", "repr", "ascii", "format", "format_map", "pformat", "substitute", "dumps"}
_COMPARES |= {"eq", "ne", "contains", "index", "count", "remove", "groupby", "__eq__", "__ne__", "__repr__"}


class Line(NamedTuple):
    """The names on one line."""

    attributes: frozenset[str]  # with the words in its strings, which `getattr` or `format` could be given
    globals: frozenset[str]
    imports: frozenset[str]
    chains: frozenset[Chain]
    reflected: frozenset[Chain]  # the objects of which it may read any attribute
    identified: frozenset[Chain]  # those whose `id` it takes
    inspected: frozenset[Label]  # what it may do more with than append to
    escaping: frozenset[Chain]  # what it may do more with than look into. An unnamed owner is "".
    stored: frozenset[str]  # outside its frame
    assigned: frozenset[str]  # the variables that it sets and then reads, whose values are not known yet
    compares: bool  # or formats


def words_in(string: str) -> list[str]:
    """The attributes that it could name, as a path or as a template."""
    is_path = string.replace(".", "").isidentifier()
    return string.split(".") if is_path else re.findall(r"\.(\w+)", string) if "{" in string else []


def _strings_in(instruction: Instruction) -> list[str]:
    values = instruction.value if type(instruction.value) is tuple else [instruction.value]
    return [value for value in values if type(value) is str]


def _chain(code: Sequence[Instruction]) -> Chain:
    """The chain that this code starts with."""
    if not code or code[0].kind not in _VARIABLES:
        return ()
    attributes = takewhile(lambda instruction: instruction.kind is Kind.ATTRIBUTE, code[1:])
    return code[0].value, *(attribute.value for attribute in attributes)


def _whole_chain(code: Sequence[Instruction]) -> Chain:
    return chain if len(chain := _chain(code)) == len(code) else ()


def _arguments(code: Sequence[Instruction]) -> tuple[Sequence[Instruction], Sequence[Instruction]]:
    """The code of the first two arguments of a call, from what follows the callee. Empty if that is unclear."""
    depths = list(accumulate(instruction.effect for instruction in code))
    end = next((i for i, depth in enumerate(depths) if depth <= 0), None)
    if end is None or code[end].kind is not Kind.CALL:
        return (), ()
    first, second = (max((i + 1 for i in range(end) if depths[i] == n), default=0) for n in (1, 2))
    return code[:first], code[first:second]


def _reflected(code: Sequence[Instruction]) -> Iterator[Chain]:
    for i, (kind, value, _) in enumerate(code):
        if kind in (Kind.MATCH, Kind.UNKNOWN) or (
            kind in (*_VARIABLES, Kind.ATTRIBUTE) and value in _ANY_OWNER
        ):
            yield ()
        elif kind in (Kind.ATTRIBUTE, Kind.SET_ATTRIBUTE) and value == "__dict__":
            start = next((j for j in range(i - 1, -1, -1) if code[j].kind is not Kind.ATTRIBUTE), 0)
            yield _chain(code[start:i])
        elif kind is Kind.GLOBAL and value in _BY_NAME:
            owner, name = _arguments(code[i + 1 :])
            if [instruction.kind for instruction in name] != [Kind.CONSTANT]:
                yield _whole_chain(owner)


def _identified(code: Sequence[Instruction]) -> Iterator[Chain]:
    for i, (kind, value, _) in enumerate(code):
        if kind is Kind.GLOBAL and value == "id":
            yield _whole_chain(_arguments(code[i + 1 :])[0])


def _asks_if_none(rest: Sequence[Instruction]) -> bool:
    match [(kind, value) for kind, value, _ in rest[:2]]:
        case [(Kind.IS_NONE, _), *_] | [(Kind.CONSTANT, None), (Kind.IS, _)]:
            return True
    return False


def _only_logs(rest: Sequence[Instruction]) -> bool:
    """Whether the code after a load only appends to that value, or asks if it is None."""
    rest = [instruction for instruction in rest[:3] if instruction.kind is not Kind.ITEM]
    appends = bool(rest) and rest[0].kind is Kind.ATTRIBUTE and rest[0].value in ("append", "extend")
    return appends or _asks_if_none(rest)


def _only_looks_into(before: Sequence[Instruction], rest: Sequence[Instruction]) -> bool:
    """Whether the value that is loaded between these is only indexed, searched, measured or dotted."""
    if not rest:
        return False
    if rest[0].kind in (Kind.ATTRIBUTE, Kind.COMPARE) or _asks_if_none(rest):
        return True
    if before and before[-1][:2] in ((Kind.GLOBAL, "len"), (Kind.GLOBAL, "isinstance")):
        return rest[0].kind in (Kind.CALL, Kind.GLOBAL)
    depths = accumulate(instruction.effect for instruction in rest)
    consumer = next(((it.kind, depth) for it, depth in zip(rest, depths, strict=True) if depth <= 0), None)
    return consumer == (Kind.ITEM, 0)


def _escaping(code: Sequence[Instruction]) -> Iterator[Chain]:
    start = 0  # of the chain that the instruction ends
    for i, instruction in enumerate(code):
        start = start if instruction.kind is Kind.ATTRIBUTE else i
        if instruction.kind in (Kind.CONSTANT, Kind.UNKNOWN):  # it may be an attribute's name, or a key
            yield from (("", name) for name in _strings_in(instruction))
        elif instruction.kind in (*_VARIABLES, Kind.ATTRIBUTE) and not _only_looks_into(
            code[:start], code[i + 1 :]
        ):
            yield _chain(code[start : i + 1]) or ("", instruction.value)


def _inspected(code: Sequence[Instruction]) -> Iterator[Label]:
    for i, instruction in enumerate(code):
        if instruction.kind is Kind.UNKNOWN:
            yield from (
                (is_variable, name) for name in _strings_in(instruction) for is_variable in (True, False)
            )
        elif instruction.kind in (*_VARIABLES, Kind.ATTRIBUTE, Kind.CONSTANT) and not _only_logs(code[i + 1 :]):
            yield from ((instruction.kind in _VARIABLES, name) for name in _strings_in(instruction))


def _assigned(code: Sequence[Instruction]) -> Iterator[str]:
    for i, (kind, name, _) in enumerate(code):
        is_set = kind in (Kind.SET_VARIABLE, Kind.SET_CELL, Kind.SET_GLOBAL)
        if is_set and any(later.kind in _VARIABLES and later.value == name for later in code[i + 1 :]):
            yield name


def line_of(code: Sequence[Instruction]) -> Line:
    def named(*kinds: Kind) -> frozenset[str]:
        """An unknown instruction counts as one of every kind."""
        chosen = (instruction for instruction in code if instruction.kind in (*kinds, Kind.UNKNOWN))
        return frozenset(name for instruction in chosen for name in _strings_in(instruction))

    kinds, strings = {instruction.kind for instruction in code}, named(Kind.CONSTANT)
    stored = named(Kind.SET_ATTRIBUTE, Kind.SET_GLOBAL, Kind.SET_CELL)
    return Line(
        attributes=named(Kind.ATTRIBUTE, Kind.SET_ATTRIBUTE, Kind.IMPORT_FROM).union(*map(words_in, strings)),
        globals=named(Kind.GLOBAL, Kind.SET_GLOBAL),
        imports=named(Kind.IMPORT, Kind.IMPORT_FROM),
        chains=frozenset(filter(None, (_chain(code[i:]) for i in range(len(code))))) | {(x,) for x in named()},
        reflected=frozenset(_reflected(code)),
        identified=frozenset(_identified(code)),
        inspected=frozenset(_inspected(code)),
        escaping=frozenset(_escaping(code)),
        stored=stored | strings if Kind.SET_ITEM in kinds else stored,
        assigned=frozenset(_assigned(code)),
        compares=bool(kinds & {Kind.COMPARE, Kind.UNKNOWN} or _COMPARES & named(*_VARIABLES, Kind.ATTRIBUTE)),
    )


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType, first_line: int) -> dict[int | None, Line]:
    """By line number. `first_line` is here because code objects may compare equal without it."""
    lines = defaultdict(list)
    for number, instruction in instructions_of(code):
        lines[number].append(instruction)
    return {number: line_of(instructions) for number, instructions in lines.items()}
