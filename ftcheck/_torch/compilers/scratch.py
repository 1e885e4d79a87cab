"""Make the small buffers of Inductor's code once. For tiny ops, that takes longer than the kernels do.

    def call(*args):                            def call(*args):
        buf0 = empty_strided_cpu(...)               scratch0, scratch1 = held = take_scratch()
        kernel(reinterpret_tensor(buf0, ...))       kernel(scratch1)
        ...                                         ...
                                                    spare.append(held)

A call that overlaps another, on a second thread, makes a set of its own.
"""

import ast
import math
import re
from typing import Any

import torch

_EMPTY, _VIEW = "empty_strided_cpu", "reinterpret_tensor"
_LARGEST, _MOST = 2**16, 2**20  # bytes of one buffer, and of all those of a graph

_TAKE = """
spare = []
def take_scratch():
    try:
        return spare.pop()
    except IndexError:
        with torch.inference_mode(False):
            return make_scratch()
"""


def options_for(largest: int) -> dict[str, bool]:
    """Inductor's. Where all buffers are small, none should go on to hold a result, which is made anew."""
    return {"allow_buffer_reuse": False, "inplace_buffers": False} if largest <= _LARGEST else {}


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def _is_a_kernel(statement: ast.stmt) -> bool:
    """Whether it only reads and writes the elements of its arguments, as generated code and `torch.mm` do."""
    is_a_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_a_call and re.match(r"(torch\.)?\w+\(", ast.unparse(statement)) is not None


def _bytes_of(empty: Any) -> float:
    try:
        shape, stride = map(ast.literal_eval, empty.args[:2])
    except ValueError:  # a size that depends on data
        return math.inf
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return int(max(span, 0) * getattr(torch, empty.args[2].attr).itemsize)


def _private_buffers(body: list[Any]) -> set[ast.AST]:
    """The small allocations that no result of the graph or of an op can be a view of."""
    roots, found = dict[str, ast.AST](), dict[ast.AST, float]()
    for statement in body:
        value: Any = getattr(statement, "value", None)
        source = value
        while _calls(source, _VIEW):
            source = source.args[0]
        if isinstance(statement, ast.Assign) and _calls(value, _EMPTY):
            roots[ast.unparse(statement.targets[0])], found[value] = value, _bytes_of(value)
        elif isinstance(statement, ast.Assign) and isinstance(source, ast.Name) and source.id in roots:
            roots[ast.unparse(statement.targets[0])] = roots[source.id]
        elif not (isinstance(statement, ast.Delete) or _is_a_kernel(statement)):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and node.id in roots:
                    found.pop(roots[node.id], None)
    chosen, total = set(), 0.0
    for empty in sorted(found, key=found.__getitem__):
        if found[empty] <= _LARGEST and (total := total + found[empty]) <= _MOST:
            chosen.add(empty)
    return chosen


class _Hoist(ast.NodeTransformer):
    """Replaces those allocations, and the views of them, by names."""

    def __init__(self, buffers: set[ast.AST]) -> None:
        self._buffers, self._renamed = buffers, dict[str, str]()
        self.definitions: dict[str, str] = {}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._renamed.get(node.id, node.id), node.ctx)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_a_view = _calls(node, _VIEW) and ast.unparse(node.args[0]) in self.definitions
        is_constant = not any(isinstance(part, ast.Name) for arg in node.args[1:] for part in ast.walk(arg))
        if node not in self._buffers and not (is_a_view and is_constant):
            return node
        self.definitions[name := f"scratch{len(self.definitions)}"] = ast.unparse(node)
        return ast.Name(name, ast.Load())

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        node.value = self.visit(node.value)
        if ast.unparse(node.value) not in self.definitions:
            return node
        self._renamed[ast.unparse(node.targets[0])] = ast.unparse(node.value)
        return None

    def visit_Delete(self, node: ast.Delete) -> ast.AST | None:
        node.targets = [target for target in node.targets if ast.unparse(target) not in self._renamed]
        return node if node.targets else None


def with_scratch(call: ast.FunctionDef) -> list[ast.stmt]:
    """The statements that define `call` anew."""
    is_straight = all(isinstance(line, ast.Assign | ast.Expr | ast.Delete) for line in call.body[:-1])
    targets = [ast.unparse(line.targets[0]) for line in call.body if isinstance(line, ast.Assign)]
    if not (is_straight and len(set(targets)) == len(targets) and (buffers := _private_buffers(call.body))):
        return [call]
    (hoist := _Hoist(buffers)).visit(call)
    names = "".join(f"{name}, " for name in hoist.definitions)
    making = "".join(f"    {name} = {definition}\n" for name, definition in hoist.definitions.items())
    call.body[:0] = ast.parse(f"{names} = held = take_scratch()").body
    call.body[-1:-1] = ast.parse("spare.append(held)").body
    return [*ast.parse(f"{_TAKE}def make_scratch():\n{making}    return {names}").body, call]
