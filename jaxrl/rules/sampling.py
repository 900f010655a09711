"""Random draws that `jax.random` makes too slowly for an inner loop."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_FEWEST_WORTH_GATHERING = 512


def gamma(key: Array, counts: Array) -> Array:
    """Exact Gamma(count, 1) draws for whole counts, with 0 for a count of 0 (Marsaglia and Tsang, 2000).

    Each round draws for a whole array from one key, where `jax.random.gamma` derives keys for every entry.
    """
    flat = counts.ravel()

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (key, own), draws = jax.random.split(state[0]), state[1]
        if flat.size < _FEWEST_WORTH_GATHERING:
            return key, jnp.where(draws < 0, _attempt(own, flat), draws)
        # Under 5% are rejected, so only those are drawn again.
        (rejected,) = jnp.nonzero(draws < 0, size=flat.size // 16, fill_value=flat.size)
        return key, draws.at[rejected].set(gamma(own, flat.at[rejected].get(mode="fill", fill_value=0)), mode="drop")

    key, own = jax.random.split(key)
    return lax.while_loop(lambda state: jnp.any(state[1] < 0), retry, (key, _attempt(own, flat)))[1].reshape(
        counts.shape
    )


def _attempt(key: Array, counts: Array) -> Array:
    """A draw, or −1 where it is rejected."""
    centre, (normal_key, uniform_key) = jnp.maximum(counts, 1) - 1 / 3, jax.random.split(key)
    normal = jax.random.normal(normal_key, counts.shape)
    step = normal * lax.rsqrt(9 * centre)
    # log v − v + 1 for v = (1 + step)³, arranged to stay accurate when the count is large.
    bound = normal**2 / 2 + centre * (3 * jnp.log1p(step) - step * (3 + step * (3 + step)))
    accepted = jnp.log(jax.random.uniform(uniform_key, counts.shape)) < bound
    return jnp.where(counts > 0, jnp.where(accepted, centre * (1 + step) ** 3, -1), 0)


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
