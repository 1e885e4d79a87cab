"""The same jobs in JAX, with `jax.checkpoint` and `lax.scan` under `jax.jit`."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import equinox.internal
import folx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.jet import jet

from benchmarks.steps import (
    adam,
    adapted_loss,
    burgers,
    equilibrium_loss,
    field,
    flow_loss,
    regression_loss,
    sgd,
)
from benchmarks.transformer import HEADS, Params

jax.config.update("jax_platforms", "cpu")


@jax.checkpoint
def _block(x: Any, weights: Any) -> tuple[Any, None]:
    norm = lambda h: (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    heads = lambda h: h.reshape(*h.shape[:-1], HEADS, -1).swapaxes(-2, -3)
    query, key, value = map(heads, jnp.split(norm(x) @ weights["qkv"], 3, -1))
    mixed = jax.nn.softmax(query @ key.mT * query.shape[-1] ** -0.5) @ value
    x = x + mixed.swapaxes(-2, -3).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(norm(x) @ weights["up"], approximate=False) @ weights["down"], None


def _loss(params: Any, x: Any) -> Any:
    return jnp.square(jax.lax.scan(_block, x, params)[0]).mean()


def _after_sgd(params: Any, x: Any) -> Any:
    step = jax.checkpoint(lambda p, _: (jax.tree.map(lambda p, g: p - 0.1 * g, p, jax.grad(_loss)(p, x)), None))
    return _loss(jax.lax.scan(step, params, length=4)[0], x)


_JOBS = {
    "gradient": jax.grad(_loss),
    "per sample": jax.vmap(jax.grad(_loss), in_axes=(None, 0), out_axes=1),
    "hvp": lambda params, x, v: jax.jvp(lambda p: jax.grad(_loss)(p, x), (params,), (v,))[1],
    "meta": jax.grad(_after_sgd),
}


def _nested_scan(step: Callable, init: Any, xs: Any) -> Any:
    """Two levels of checkpoints, as near to the root of the length as divides it."""
    outer = max(count for count in range(1, math.isqrt(len(xs)) + 1) if len(xs) % count == 0)
    stretch = jax.checkpoint(lambda carry, part: jax.lax.scan(jax.checkpoint(step), carry, part))
    return jax.lax.scan(stretch, init, xs.reshape(outer, -1, *xs.shape[1:]))[0]


def _classifier_loss(params: Any, x: Any, y: Any, weights: Any) -> Any:
    logits = jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2]
    return -(jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1)[:, 0] * weights).mean()


def _after_adam(weights: Any, params: Any, x: Any, y: Any, batches: Any) -> Any:
    def step(state: Any, rows: Any) -> tuple[Any, None]:
        return adam(
            state, jax.grad(_classifier_loss)(state[0], x[rows], y[rows], weights[rows]), jnp.sqrt
        ), None

    zeros = [jnp.zeros_like(weight) for weight in params]
    return _classifier_loss(_nested_scan(step, (params, zeros, zeros), batches)[0], x, y, 1.0)


def _after_burgers(u: Any, times: Any) -> Any:
    return jnp.square(_nested_scan(lambda u, _: (burgers(u, jnp.roll), None), u, times)).sum()


_regression = partial(regression_loss, tanh=jnp.tanh)


def _after_maml(params: Any, x: Any, y: Any) -> Any:
    return jax.vmap(partial(adapted_loss, _regression, jax.grad, params))(x, y).mean()


def _after_rates(rates: Any, params: Any, x: Any, y: Any) -> Any:
    step = lambda params, rate: (sgd(params, jax.grad(_regression)(params, x, y), rate), None)
    return _regression(_nested_scan(step, params, rates), x, y)


def _root(condition: Callable, solver: Callable, start: Any) -> Any:
    linear = lambda matvec, b: jax.scipy.sparse.linalg.gmres(matvec, b, tol=1e-5, solve_method="incremental")[0]
    transposable = lambda matvec, b: jax.lax.custom_linear_solve(matvec, b, linear, linear)
    return jax.lax.custom_root(condition, start, lambda _, start: solver(start), transposable)


_LIB = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("abs", "clip", "minimum", "tanh", "where")},
    stop_gradient=jax.lax.stop_gradient,
    vmap=jax.vmap,
    while_loop=partial(equinox.internal.while_loop, kind="checkpointed", max_steps=1024),
    iterate=jax.lax.while_loop,
    root=_root,
)


def _eighth(params: Any, x: Any) -> Any:
    terms = [jnp.ones_like(x), *[jnp.zeros_like(x)] * 7]
    return jnp.mean(jet(partial(field, jnp.tanh, params), (x,), (terms,))[1][-1] ** 2)


def _laplacian(params: Any, x: Any) -> Any:
    one = lambda x: folx.forward_laplacian(lambda x: field(jnp.tanh, params, x)[0])(x).laplacian
    return jnp.mean(jax.vmap(one)(x) ** 2)


_LOOPS = {
    "eighth": _eighth,
    "laplacian": _laplacian,
    "adam": _after_adam,
    "burgers": _after_burgers,
    "maml": _after_maml,
    "rates": _after_rates,
    "flow": partial(flow_loss, _LIB),
    "equilibrium": partial(equilibrium_loss, _LIB),
}


def _compiled(fn: Callable, args: Any) -> tuple[Callable[[], Any], int]:
    """A run that waits for its result, and its peak by XLA's own accounting."""
    compiled = jax.jit(fn).lower(*args).compile()
    memory = compiled.memory_analysis()
    return lambda: jax.block_until_ready(
        compiled(*args)
    ), memory.temp_size_in_bytes + memory.output_size_in_bytes


def prepare(job: str, params: Params, x: torch.Tensor) -> tuple[Callable[[], Any], int, Params]:
    """A compiled run, its peak, and its result in torch's layout."""
    layers = {name: jnp.stack([layer[name].numpy() for layer in params]) for name in params[0]}
    # Were the direction the parameters themselves, XLA would merge each product with its tangent.
    direction = [jax.tree.map(lambda leaf: leaf[::-1], layers)] if job == "hvp" else []
    run, peak = _compiled(_JOBS[job], (layers, jnp.array(x.numpy()), *direction))
    stacked = {name: torch.tensor(np.array(leaf)) for name, leaf in run().items()}
    return run, peak, [{name: leaf[i] for name, leaf in stacked.items()} for i in range(len(params))]


def prepare_loop(job: str, *args: Any) -> tuple[Callable[[], Any], int, Any]:
    run, peak = _compiled(jax.grad(_LOOPS[job]), jax.tree.map(lambda leaf: jnp.array(leaf.numpy()), args))
    return run, peak, jax.tree.map(lambda leaf: torch.tensor(np.array(leaf)), run())
