"""Random draws that `jax.random` makes too slowly for an inner loop."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def gamma(key: Array, counts: Array) -> Array:
    """Exact Gamma(count, 1) draws for whole counts, with 0 for a count of 0 (Marsaglia and Tsang, 2000).

    Each round draws for the whole array from one key, where `jax.random.gamma` derives keys for every entry.
    """
    centre = jnp.maximum(counts, 1) - 1 / 3

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, draws, pending = state
        key, normal_key, uniform_key = jax.random.split(key, 3)
        normal = jax.random.normal(normal_key, counts.shape)
        step = normal * lax.rsqrt(9 * centre)
        # log v − v + 1 for v = (1 + step)³, arranged to stay accurate when the count is large.
        bound = normal**2 / 2 + centre * (3 * jnp.log1p(step) - step * (3 + step * (3 + step)))
        accepted = pending & (jnp.log(jax.random.uniform(uniform_key, counts.shape)) < bound)
        return key, jnp.where(accepted, centre * (1 + step) ** 3, draws), pending & ~accepted

    return lax.while_loop(lambda state: state[2].any(), retry, (key, jnp.zeros_like(centre), counts > 0))[1]
