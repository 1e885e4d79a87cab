"""The same transformer in JAX: `jax.checkpoint` on each block, in a `lax.scan`, under `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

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
    "hvp": lambda params, x: jax.jvp(lambda p: jax.grad(_loss)(p, x), (params,), (params,))[1],
    "meta": jax.grad(_after_sgd),
}


def prepare(job: str, params: Params, x: torch.Tensor) -> tuple[Callable[[], Any], int, Params]:
    """A compiled run, its peak by XLA's own accounting, and its result in torch's layout."""
    args = (
        {name: jnp.stack([layer[name].numpy() for layer in params]) for name in params[0]},
        jnp.array(x.numpy()),
    )
    compiled = jax.jit(_JOBS[job]).lower(*args).compile()
    memory, run = compiled.memory_analysis(), lambda: jax.block_until_ready(compiled(*args))
    stacked = {name: torch.tensor(np.array(each)) for name, each in run().items()}
    result = [{name: each[i] for name, each in stacked.items()} for i in range(len(params))]
    return run, memory.temp_size_in_bytes + memory.output_size_in_bytes, result
