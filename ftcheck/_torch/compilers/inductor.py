"""Inductor, and the code that it generates for the CPU, as something that loads and runs without it."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ftcheck._torch import private
from ftcheck._torch.compilers import scratch
from ftcheck._torch.compilers.dynamo import INDUCTOR_MODULES

Function = Callable[..., Any]
Files = dict[str, bytes]

# Inductor's patterns are behind most of its wrong results. Without them the benchmark is as fast.
_OPTIONS = {"pattern_matcher": False}
_OWN_CODE = hashlib.sha256(Path(__file__).read_bytes() + Path(scratch.__file__).read_bytes()).hexdigest()
_MAIN = "call.py"  # each other file is a library with one kernel, named after its variable and its module


class Compiled(NamedTuple):
    """What Inductor has made of a graph."""

    run: Function  # through torch's wrappers
    files: Files | None  # for `load`. None if the wrappers do more than to pass on inputs and results


def settings() -> object:
    """All that can change the files of a graph here: Inductor's settings, and this module and `scratch`."""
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
    graph: fx.GraphModule, examples: Callable[[], Sequence[Tensor]], has_scratch: bool = False
) -> Compiled:
    """`examples` makes tensors like its inputs. Raises FileNotFoundError if there is no C++ compiler."""
    no_compiler = private("torch._inductor.exc:InvalidCxxCompiler")
    shapes = private("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    with private("torch._subclasses.fake_tensor:FakeTensorMode")(shape_env=shapes, allow_non_fake_inputs=True):
        fakes = list(examples())
    signature, generated = _signature_of(graph), []

    def inner_compile(functional: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_alike = _signature_of(functional) == signature
        code = private("torch._inductor.compile_fx:compile_fx_inner")(functional, *args, **kwargs)
        generated.append(code if is_alike else None)
        return code

    try:
        compile_fx = private("torch._inductor.compile_fx:compile_fx")
        decompositions = {**private("torch._inductor.decomposition:select_decomp_table")(), **_DECOMPOSITIONS}
        # A hit in that cache would skip `inner_compile`.
        with private("torch._functorch.config:patch")(enable_autograd_cache=False):
            run = compile_fx(
                graph,
                fakes,
                inner_compile=inner_compile,
                config_patches=dict(_OPTIONS),
                decompositions=decompositions,
            )
    except Exception as error:
        if no_compiler.__name__ in f"{type(error).__name__} {error}":
            raise FileNotFoundError from error
        raise
    return Compiled(run, _files_of(generated[0], has_scratch) if len(generated) == 1 and generated[0] else None)


def _signature_of(module: fx.GraphModule) -> tuple[int, int]:
    return len(module.graph.find_nodes(op="placeholder")), len(module.graph.output_node().args[0])  # type: ignore[arg-type]


class _WithoutInductor(ast.NodeTransformer):
    """Calls torch's matmuls by their own names, and takes the inputs one by one."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == "extern_kernels":
            is_torchs = getattr(self._scope["extern_kernels"], node.attr) is getattr(torch, node.attr, None)
            node.value.id = "torch" if is_torchs else node.value.id
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if ast.unparse(node) == "args.clear()" else self.generic_visit(node)


def _files_of(code: Any, has_scratch: bool) -> Files | None:
    """Its function, with just the statements that define what that names, and the libraries of its kernels."""
    scope = getattr(code.current_callable, "__globals__", {})
    if set(code.device_types) - {"cpu"} or code.constants or "call" not in scope:
        return None
    module = ast.parse(code.source_code)
    call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    call.args = ast.arguments([], [], ast.arg("args"), [], [], None, [])
    wanted, files = _names_in(_WithoutInductor(scope).visit(call)) | {"torch"}, {}
    statements: list[ast.stmt] = scratch.with_scratch(call) if has_scratch else [call]
    for statement in reversed(module.body):
        if defined := wanted & _names_defined_by(statement):
            if (library := getattr(scope[name := min(defined)], "__self__", None)) and "cpp_" in name:
                files[f"{name} {library.__name__}"] = Path(library.__file__).read_bytes()
            else:
                statements.insert(0, statement)
                wanted |= _names_in(statement)
    source = ast.unparse(ast.Module(statements, []))
    return None if "inductor" in source else files | {_MAIN: source.encode()}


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
    pointer = private("torch._C:_dynamo.guards._torchinductor_pyobject_tensor_data_ptr")
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(pointer)  # each kernel reads it as it loads
    scope: dict[str, Any] = {"__name__": f"{INDUCTOR_MODULES}.generated"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for variable, name in (file.split() for file in files if file != _MAIN):
            path = Path(folder, f"{variable}{importlib.machinery.EXTENSION_SUFFIXES[-1]}")
            path.write_bytes(files[f"{variable} {name}"])
            spec: Any = importlib.util.spec_from_file_location(name, path)
            scope[variable] = importlib.util.module_from_spec(spec).kernel
    exec(compile(files[_MAIN], "<inductor>", "exec"), scope)
    call: Function = scope["call"]
    return call
