"""Random draws that `jax.random` makes too slowly for an inner loop."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Words = TypeVar("Words", Array, np.ndarray)
_FEWEST_WORTH_GATHERING = 512


def gamma(key: Array, counts: Array) -> Array:
    """Exact Gamma(count, 1) draws for whole counts, with 0 for a count of 0 (Marsaglia and Tsang, 2000).

    Each round draws for a whole array from one key, where `jax.random.gamma` derives keys for every entry.
    """
    flat = counts.ravel()

    def any_rejected(carry: tuple[Array, Array]) -> Array:
        _, draws = carry
        return jnp.any(draws < 0)

    def redraw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, draws = carry
        key, draw_key = jax.random.split(key)
        if flat.size < _FEWEST_WORTH_GATHERING:
            return key, jnp.where(draws < 0, _attempt(draw_key, flat), draws)
        # Under 5% are rejected, so only those are drawn again.
        (rejected,) = jnp.nonzero(draws < 0, size=flat.size // 16, fill_value=flat.size)
        redrawn = gamma(draw_key, flat.at[rejected].get(mode="fill", fill_value=0))
        return key, draws.at[rejected].set(redrawn, mode="drop")

    key, draw_key = jax.random.split(key)
    _, draws = lax.while_loop(any_rejected, redraw, (key, _attempt(draw_key, flat)))
    return draws.reshape(counts.shape)


def _attempt(key: Array, counts: Array) -> Array:
    """A draw, or −1 where it is rejected."""
    normal_key, uniform_key = jax.random.split(key)
    centre = jnp.maximum(counts, 1) - 1 / 3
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
    # Sorting one array is much faster than sorting two, so each position goes in the low bits of its random number.
    low_bits = jnp.uint32(2**12 - 1)
    random_bits = jax.random.bits(key, (number, length), jnp.uint32)
    positions = lax.broadcasted_iota(jnp.uint32, (number, length), 1)
    tagged = random_bits & ~low_bits | positions
    return (jnp.sort(tagged, axis=1, stable=False) & low_bits).astype(jnp.int32)


def integers_below(key: Array, count: int, limit: Array) -> Array:
    """Whole numbers from 0 to `limit` − 1, each with a probability within 2⁻³² of the others', [count]."""
    return below(jax.random.bits(key, (count,), jnp.uint32), limit)


def below(bits: Array, limit: Array) -> Array:
    """A whole number from 0 to `limit` − 1 for each word of 32 random bits."""
    return lax.mulhi(bits, jnp.full_like(bits, limit)).astype(jnp.int32)


def word_in_sequence(seed: Array, position: Array) -> Array:
    """32 random bits for each position, from one random word: SplitMix with MurmurHash3's 32-bit mixer.

    This takes a tenth of the work of a new key, and suits short sequences, each from a fresh seed.
    """
    return mixed(seed + position.astype(jnp.uint32) * np.uint32(0x9E3779B9))


def mixed(bits: Words) -> Words:
    """MurmurHash3's finaliser, of uint32 in JAX or in NumPy."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
