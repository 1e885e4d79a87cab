"""The shape of the package: imports run one way, and private torch names stay behind one door."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import ftcheck

ROOT = Path(ftcheck.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in sorted(ROOT.rglob("*.py"))
}
# Each may import only from those before it.
ORDER = """errors _torch _util policies _plan _tape _program _rules _guard _transforms _graph _jit _control
_distributed _solve optim _nn _explain _compat __init__"""


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def ours(module):
    return {name for name in imports_of(module) if name.partition(".")[0] == "ftcheck"}


@pytest.mark.parametrize("module", FILES)
def test_imports_point_down(module):
    rank = lambda name: ORDER.split().index(f"{name}.__init__".split(".")[1])
    assert [name for name in ours(module) if rank(name) > rank(module)] == []


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter({module: ours(module) for module in FILES}).static_order()) >= set(
        FILES
    )


@pytest.mark.parametrize("module", [module for module in FILES if "._torch." not in module])
def test_private_torch_names_stay_in_one_package(module):
    assert re.findall(r"\b(?:torch|aten)[\w.]*\._[A-Za-z]\w*", FILES[module].read_text()) == []


def test_runtime_imports_are_torch_and_what_comes_with_it():
    third_party = {name.partition(".")[0] for module in FILES for name in imports_of(module)}
    assert third_party - sys.stdlib_module_names <= {
        "ftcheck",
        "torch",
        "optree",
        "filelock",
        "networkx",
        "matplotlib",
    }


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in FILES.values())
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if type(node) is ast.ClassDef
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_loops_know_jit_by_its_captured_step_and_its_graphs_alone():
    imported = {name for module in FILES if "._control." in module for name in ours(module)}
    assert {name for name in imported if "._jit." in name} <= {"ftcheck._jit.step", "ftcheck._jit.binding"}


def test_networkx_is_imported_only_when_it_is_needed():
    code = "import sys, torch; known = {*sys.modules}; import ftcheck; print(*sys.modules.keys() - known)"
    assert "networkx" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
