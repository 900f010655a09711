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


def shuffles(key: Array, number: int, length: int) -> Array:
    """Random orders of `length` things, [number, length]."""
    if length > 2**12:
        return jax.random.permutation(key, jnp.broadcast_to(jnp.arange(length), (number, length)), 1, independent=True)
    # Each position rides in the low bits of its own random number, because sorting one array is much the fastest.
    low_bits = jnp.uint32(2**12 - 1)
    tagged = jax.random.bits(key, (number, length), jnp.uint32) & ~low_bits | lax.broadcasted_iota(
        jnp.uint32, (number, length), 1
    )
    return (jnp.sort(tagged, axis=1, stable=False) & low_bits).astype(jnp.int32)


def below(key: Array, count: int, limit: Array) -> Array:
    """Whole numbers from 0 to `limit` − 1, each with a probability within 2⁻³² of the others', [count]."""
    bits = jax.random.bits(key, (count,), jnp.uint32)
    return lax.mulhi(bits, jnp.full_like(bits, limit)).astype(jnp.int32)
