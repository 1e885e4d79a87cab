"""JAX-style transforms for PyTorch: `remat`, `grad` and `vmap` over pytrees, nesting in any order."""

from ftcheck import _compat, optim  # noqa: F401
from ftcheck._control.cond import cond
from ftcheck._control.scan import scan
from ftcheck._control.stream import stream
from ftcheck._control.while_loop import while_loop
from ftcheck._distributed.collectives import all_gather, pmean, psum, psum_scatter
from ftcheck._distributed.shard_map import shard_map
from ftcheck._explain.explain import explain
from ftcheck._explain.report import Report
from ftcheck._jit.jit import jit
from ftcheck._nn.functions import as_function
from ftcheck._nn.modules import remat_modules
from ftcheck._nn.sequential import remat_sequential
from ftcheck._nn.zero_grad import zero_grad
from ftcheck._solve.root import custom_root
from ftcheck._solve.solver import LinearSolver
from ftcheck._transforms.batching.vmap import vmap
from ftcheck._transforms.custom.from_autograd import from_autograd
from ftcheck._transforms.custom.rules import custom_jvp, custom_vjp
from ftcheck._transforms.grad import grad, value_and_grad, vjp
from ftcheck._transforms.jacobians import hessian, jacfwd, jacrev
from ftcheck._transforms.jvp import hvp, jvp
from ftcheck._transforms.linearize import linearize
from ftcheck._transforms.remat import checkpoint_name, declare_pure, remat
from ftcheck._transforms.taylor.transforms import jet, laplacian
from ftcheck._util.opcall import OpCall
from ftcheck.errors import RematError
from ftcheck.policies import (
    Policy,
    memory_budget,
    min_cut,
    save_everything,
    save_matmuls,
    save_names,
    save_nothing,
    save_ops,
)

__version__ = "0.2.0.dev0"

__all__ = [
    "LinearSolver",
    "OpCall",
    "Policy",
    "RematError",
    "Report",
    "all_gather",
    "as_function",
    "checkpoint_name",
    "cond",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "declare_pure",
    "explain",
    "from_autograd",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jet",
    "jit",
    "jvp",
    "laplacian",
    "linearize",
    "memory_budget",
    "min_cut",
    "optim",
    "pmean",
    "psum",
    "psum_scatter",
    "remat",
    "remat_modules",
    "remat_sequential",
    "save_everything",
    "save_matmuls",
    "save_names",
    "save_nothing",
    "save_ops",
    "scan",
    "shard_map",
    "stream",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
    "zero_grad",
]
