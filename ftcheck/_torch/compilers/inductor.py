"""Inductor, and the code that it generates for the CPU, as something that loads and runs without it."""

import ast
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._torch import private
from ftcheck._torch.compilers import libraries, scratch
from ftcheck._torch.compilers.dynamo import INDUCTOR_MODULES

Function = Callable[..., Any]
Files = dict[str, bytes]

_OPTIONS = {
    "pattern_matcher": False,  # its patterns are behind most of its wrong results, and gain nothing here
    "use_joint_graph_passes": False,  # without the patterns they do little, and still load all of those
    "cpp.vec_isa_ok": True,  # or it would compile a trial for each instruction set, which takes 7 s
}
_OWN_CODE = hashlib.sha256(
    b"".join(Path(file).read_bytes() for file in (__file__, libraries.__file__, scratch.__file__))
).hexdigest()
_MAIN = "call.py"  # each other file is a library of kernels


class NoCompiler(Exception):
    """There is no C++ compiler that works."""


class Direct(NamedTuple):
    """How to make code that runs without torch's wrappers."""

    has_scratch: bool
    largest: int  # the bytes of the graph's largest tensor


class _Generated(BaseException):
    """Stops Inductor once it has written its code, before it builds any of that."""

    def __init__(self, source: str, kernels: dict[str, str]) -> None:
        self.source, self.kernels = source, kernels


def settings() -> object:
    """All that can change the files of a graph here: Inductor's settings, and the code that makes them."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith(("TORCHINDUCTOR_", "CXX")))
    config = private("torch._inductor.config:get_config_copy")()
    in_order = {
        name: sorted(map(repr, value)) if isinstance(value, set) else value for name, value in config.items()
    }
    return _OWN_CODE, [item for item in environment if item[0] != "TORCHINDUCTOR_CACHE_DIR"], in_order


def _expm1(x: Tensor) -> Any:
    return (x / 2).tanh() * (x.exp() + 1) if x.is_cpu and x.is_floating_point() else NotImplemented


def _atanh(x: Tensor) -> Any:
    return (x.log1p() - (-x).log1p()) / 2 if x.is_cpu and x.is_floating_point() else NotImplemented


# Inductor's own vectorized forms of these lose every digit near zero.
_DECOMPOSITIONS = {torch.ops.aten.expm1.default: _expm1, torch.ops.aten.atanh.default: _atanh}


def compile_graph(
    graph: fx.GraphModule, examples: Callable[[], Sequence[Tensor]], direct: Direct | None
) -> Files | Function:
    """With `direct` it gives files for `load`, unless the code needs Inductor or torch's wrappers to run.

    `examples` makes tensors like its inputs.
    """
    no_compiler = private("torch._inductor.exc:InvalidCxxCompiler")
    shapes = private("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    with private("torch._subclasses.fake_tensor:FakeTensorMode")(shape_env=shapes, allow_non_fake_inputs=True):
        fakes = list(examples())
    signature = _signature_of(graph)
    options = _OPTIONS | (scratch.options_for(direct.largest) if direct and direct.has_scratch else {})

    def inner_compile(functional: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if direct is None or _signature_of(functional) != signature:
            return private("torch._inductor.compile_fx:compile_fx_inner")(functional, *args, **kwargs)
        with (
            private("torch.utils._python_dispatch:_disable_current_modes")(),
            _stopping_at_the_code(direct.has_scratch),
        ):
            kwargs.setdefault("is_backward", False)  # torch 2.14 leaves it to the function that this skips
            return private("torch._inductor.compile_fx:_compile_fx_inner")(functional, *args, **kwargs)

    try:
        try:
            decompositions = private("torch._inductor.decomposition:select_decomp_table")() | _DECOMPOSITIONS
            # A hit in that cache would skip `inner_compile`.
            with private("torch._functorch.config:patch")(enable_autograd_cache=False):
                run: Function = private("torch._inductor.compile_fx:compile_fx")(
                    graph,
                    fakes,
                    inner_compile=inner_compile,
                    config_patches=options,
                    decompositions=decompositions,
                )
            return run
        except _Generated as code:
            with private("torch._inductor.config:patch")(_OPTIONS):
                return libraries.build(code.kernels) | {_MAIN: code.source.encode()}
    except Exception as error:
        if no_compiler.__name__ in f"{type(error).__name__} {error}":
            raise NoCompiler from error
        raise


@contextmanager
def _stopping_at_the_code(has_scratch: bool) -> Iterator[None]:
    """Inductor shows its code to a debugger before it loads that, unless it finds the code in its cache."""

    def output_code(path: str) -> None:
        graph = private("torch._inductor.virtualized:V").graph
        if not (set(graph.device_types) - {"cpu"} or graph.constants):
            source, kernels = _standalone(Path(path).read_text(encoding="utf-8"), has_scratch)
            if "inductor" not in source:
                raise _Generated(source, kernels)

    debugger = private("torch._inductor.debug:DebugContext")()
    debugger.output_code = output_code
    with debugger, private("torch._inductor.config:patch")(fx_graph_cache=False, fx_graph_remote_cache=False):
        yield


def _signature_of(module: fx.GraphModule) -> tuple[int, int]:
    return len(module.graph.find_nodes(op="placeholder")), len(module.graph.output_node().args[0])  # type: ignore[arg-type]


class _WithoutInductor(ast.NodeTransformer):
    """Calls torch's matmuls by their own names, and takes the inputs one by one."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == "extern_kernels":
            kernel = getattr(private("torch._inductor.select_algorithm:extern_kernels"), node.attr)
            is_torchs = kernel is getattr(torch, node.attr, None)
            node.value.id = "torch" if is_torchs else node.value.id
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if ast.unparse(node) == "args.clear()" else self.generic_visit(node)


def _standalone(code: str, has_scratch: bool) -> tuple[str, dict[str, str]]:
    """Its function, with just the statements that define what that names, and the C++ of its kernels."""
    module, kernels = ast.parse(code), {}
    call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    call.args = ast.arguments([], [], ast.arg("args"), [], [], None, [])
    wanted = _names_in(_WithoutInductor().visit(call)) | {"torch"}
    statements: list[ast.stmt] = scratch.with_scratch(call) if has_scratch else [call]
    for statement in reversed(module.body):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [_, cpp])):
                kernels[name] = ast.literal_eval(cpp)
            case _ if wanted & _names_defined_by(statement):
                statements.insert(0, statement)
                wanted |= _names_in(statement)
    return ast.unparse(ast.Module(statements, [])), kernels


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _names_defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return {statement.name} if isinstance(statement, ast.FunctionDef | ast.ClassDef) else set()


def load(files: Files) -> Function:
    """It takes the graph's inputs one by one. It bumps no version, and its views have counters of their own."""
    scope: dict[str, Any] = {"__name__": f"{INDUCTOR_MODULES}.generated"}
    scope |= libraries.load({name: contents for name, contents in files.items() if name != _MAIN})
    exec(compile(files[_MAIN], "<inductor>", "exec"), scope)
    call: Function = scope["call"]
    return call
