"""JAX-style transforms for PyTorch: `remat`, `grad` and `vmap` over pytrees, nesting in any order."""

from ftcheck._jit.jit import jit
from ftcheck._planning.policies import memory_budget, min_cut
from ftcheck._report.explain import explain
from ftcheck._report.report import Report
from ftcheck._training.modules import remat_modules
from ftcheck._training.zero_grad import zero_grad
from ftcheck._transforms.grad import grad, value_and_grad, vjp
from ftcheck._transforms.jacobians import hessian, jacfwd, jacrev
from ftcheck._transforms.jvp import hvp, jvp
from ftcheck._transforms.remat import checkpoint_name, declare_pure, remat
from ftcheck._transforms.scan import scan
from ftcheck._transforms.sequential import remat_sequential
from ftcheck._transforms.vmap import vmap
from ftcheck.errors import RematError
from ftcheck.policies import OpCall, Policy, save_everything, save_matmuls, save_names, save_nothing, save_ops

__all__ = [
    "OpCall",
    "Policy",
    "RematError",
    "Report",
    "checkpoint_name",
    "declare_pure",
    "explain",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "memory_budget",
    "min_cut",
    "remat",
    "remat_modules",
    "remat_sequential",
    "save_everything",
    "save_matmuls",
    "save_names",
    "save_nothing",
    "save_ops",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
    "zero_grad",
]
