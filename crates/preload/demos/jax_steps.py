"""JAX sorts and sums integers of several shapes, so the result is exact."""

import jax
import jax.numpy as jnp
from demo import measure

assert jax.default_backend() == "gpu", "JAX found no GPU"


@jax.jit
def step(keys: jax.Array) -> jax.Array:
    return jnp.cumsum(jnp.sort(keys * 40503 % 65521, axis=1), axis=0) % 65521


def one_pass() -> int:
    total = 0
    for index in range(200):
        rows = 256 * (index % 8 + 1)
        keys = jnp.arange(rows * 2048, dtype=jnp.uint32).reshape(rows, 2048) + index
        total += int(step(step(keys)).sum())
    return total


measure(one_pass)
