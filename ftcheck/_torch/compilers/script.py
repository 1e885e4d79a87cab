"""TorchScript's executor, which after two calls puts one autograd node in place of a run of ops.

That node detaches its inputs from every level and joins only the innermost again, so outer derivatives are
zero. A call cannot be intercepted, and an executor keeps its plan. So such plans are dropped beforehand.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ftcheck._torch import private

_KINDS = torch.ScriptFunction, torch.ScriptMethod
_last_graph = private("torch._C:_last_executed_optimized_graph")
optimized_execution = private("torch.jit:optimized_execution")
_FUSED, _FALLBACK = "prim::DifferentiableGraph", "prim::CallFunction"  # a fallback has a plan of its own
_IDLE = torch.jit.CompilationUnit("def idle():\n    return 0\n")

_lock = threading.Lock()
_counts: list[int] = []
_scripts: list[weakref.ref[Any]] = []


def live_scripts() -> list[Any]:
    """The functions and methods. Each refers to its class, whose count thus tells when to look again."""
    with _lock:
        scripts = [ref() for ref in _scripts]
        if _counts != list(map(sys.getrefcount, _KINDS)) or None in scripts:
            found = (script for script in (*scripts, *gc.get_referrers(*_KINDS)) if type(script) in _KINDS)
            scripts = list({id(script): script for script in found}.values())
            _scripts[:], _counts[:] = map(weakref.ref, scripts), map(sys.getrefcount, _KINDS)
        return scripts


def _may_be_fused(script: Any) -> bool:
    if type(script) is torch.ScriptMethod and script.name != "forward":
        return True  # only that one's plan can be seen
    holder: Any = script.owner if type(script) is torch.ScriptMethod else script
    try:
        state = holder.get_debug_state()
    except RuntimeError:  # it has no plan yet
        return False
    return any(
        plan.graph.findNode(kind) for plan in state.execution_plans.values() for kind in (_FUSED, _FALLBACK)
    )


def drop_fused_plans(scripts: Sequence[Any]) -> None:
    for script in filter(_may_be_fused, scripts):
        script._debug_flush_compilation_cache()
    if has_run_fused():
        _IDLE.idle()


def has_run_fused() -> bool:
    """Whether the last script that this thread ran did so by such a plan."""
    return (graph := _last_graph()) is not None and graph.findNode(_FUSED) is not None


def calls_any(script: Any, names: Sequence[str]) -> bool:
    graph = script.inlined_graph
    return any(graph.findNode(f"aten::{name}") for name in names)


def sets_grad_mode(script: Any) -> bool:
    return calls_any(script, ["set_grad_enabled"]) or script.inlined_graph.findNode("prim::Enter") is not None
