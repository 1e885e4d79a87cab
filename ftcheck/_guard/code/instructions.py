"""Bytecode in a few kinds of instruction, which are the same on every version of Python."""

import dis
import enum
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Kind(enum.Enum):
    """What an instruction does, as far as a guard cares."""

    VARIABLE = enum.auto()  # loads a local or a closure variable
    GLOBAL = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    SET_VARIABLE = enum.auto()
    SET_CELL = enum.auto()
    SET_GLOBAL = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    SET_ITEM = enum.auto()
    IMPORT = enum.auto()
    IMPORT_FROM = enum.auto()
    CALL = enum.auto()
    IS = enum.auto()
    IS_NONE = enum.auto()
    COMPARE = enum.auto()  # or format, which also lets C code read an operand's attributes
    MATCH = enum.auto()
    OTHER = enum.auto()  # works on the stack alone
    UNKNOWN = enum.auto()  # from a newer Python, so it may do anything


class Instruction(NamedTuple):
    """`value` is its name or its constant, and `effect` is how much deeper the stack gets."""

    kind: Kind
    value: Any = None
    effect: int = 0


_KINDS = {
    Kind.VARIABLE: "LOAD_FAST(_CHECK|_BORROW)?|LOAD_(CLASS|FROM_DICT_OR_)?DEREF",
    Kind.GLOBAL: "LOAD_(GLOBAL|NAME|FROM_DICT_OR_GLOBALS)",
    Kind.CONSTANT: "LOAD_(CONST|SMALL_INT)|RETURN_CONST",
    Kind.ATTRIBUTE: "LOAD_(ATTR|METHOD|SUPER_ATTR)",
    Kind.ITEM: "BINARY_(SUBSCR|SLICE)",
    Kind.SET_VARIABLE: "(STORE|DELETE)_(FAST|NAME)",
    Kind.SET_CELL: "(STORE|DELETE)_DEREF",
    Kind.SET_GLOBAL: "(STORE|DELETE)_GLOBAL",
    Kind.SET_ATTRIBUTE: "(STORE|DELETE)_ATTR",
    Kind.SET_ITEM: "STORE_SUBSCR",
    Kind.IMPORT: "IMPORT_NAME",
    Kind.IMPORT_FROM: "IMPORT_FROM",
    Kind.CALL: "PRECALL|CALL(_KW|_METHOD|_FUNCTION(_KW|_EX)?)?",
    Kind.IS: "IS_OP",
    Kind.IS_NONE: r"POP_JUMP_\w*NONE",
    Kind.COMPARE: r"(COMPARE|CONTAINS)_OP|FORMAT_\w+|CONVERT_VALUE|(BINARY|INPLACE)_MODULO",
    Kind.MATCH: "MATCH_CLASS",
    Kind.OTHER: (
        r"(BINARY|UNARY|INPLACE|BUILD|POP|JUMP|GET|END|SETUP|RETURN|YIELD|UNPACK|LIST|SET|DICT|MAP|ROT|DUP"
        r"|BEFORE|CHECK|CALL_INTRINSIC)_\w+|MATCH_(MAPPING|SEQUENCE|KEYS)|COPY(_\w+)?|MAKE_(CELL|FUNCTION)"
        r"|LOAD_(CLOSURE|FAST_AND_CLEAR|BUILD_CLASS|ASSERTION_ERROR|COMMON_CONSTANT|LOCALS|SPECIAL)"
        r"|PUSH_(NULL|EXC_INFO)|(STORE_SLICE|DELETE_SUBSCR)|RAISE_VARARGS|RERAISE|FOR_ITER|SWAP|SEND|RESUME"
        r"|TO_BOOL|KW_NAMES|GEN_START|WITH_EXCEPT_START|CLEANUP_THROW|PRINT_EXPR|ASYNC_GEN_WRAP"
        r"|PREP_RERAISE_STAR"
    ),
}
_PADDING = ("EXTENDED_ARG", "NOP", "NOT_TAKEN")
_FUSED = re.compile(r"((?:LOAD|STORE)_FAST(?:_BORROW)?)_((?:LOAD|STORE)_FAST(?:_BORROW)?)")
_OPERATORS = {"[]": Kind.ITEM, "%": Kind.COMPARE, "%=": Kind.COMPARE}  # among those of BINARY_OP


def kind_of(opname: str) -> Kind:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, opname)), Kind.UNKNOWN)


_KIND_OF = {opname: kind_of(opname) for opname in dis.opmap}


def _split(raw: dis.Instruction) -> Iterator[Instruction]:
    if fused := _FUSED.fullmatch(raw.opname):
        for opname, name in zip(fused.groups(), raw.argval, strict=True):
            yield Instruction(kind_of(opname), name, 1 if opname.startswith("LOAD") else -1)
        return
    kind = _OPERATORS.get(raw.argrepr, Kind.OTHER) if raw.opname == "BINARY_OP" else _KIND_OF[raw.opname]
    if raw.opname == "LOAD_SUPER_ATTR":  # it follows a load of `self`, but takes no attribute of that
        yield Instruction(Kind.OTHER)
    yield Instruction(kind, raw.argval, dis.stack_effect(raw.opcode, raw.arg, jump=False))


def instructions_of(code: CodeType) -> Iterator[tuple[int | None, Instruction]]:
    """Each with the number of its line."""
    numbers = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    raws = list(dis.get_instructions(code))
    # From Python 3.13 on, LOAD_FAST also loads the cells for a closure, which reads no variable.
    reused = {raw.argval for raw in raws if raw.opname == "LOAD_FAST_AND_CLEAR"}
    cells = {*code.co_cellvars, *code.co_freevars} - reused
    for raw in raws:
        number = numbers.get(raw.offset)
        if raw.is_jump_target:  # what is on the stack need not have come from the instruction before
            yield number, Instruction(Kind.OTHER)
        for instruction in () if raw.opname in _PADDING else _split(raw):
            is_cell = "_FAST" in raw.opname and instruction.kind is Kind.VARIABLE and instruction.value in cells
            yield number, instruction._replace(kind=Kind.OTHER) if is_cell else instruction
