"""Sets of up to 32 squares as the bits of a uint32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def bit(place: Array) -> Array:
    return jnp.uint32(1) << place.astype(jnp.uint32)


def as_flags(word: Array, places: np.ndarray) -> Array:
    """Whether each of these bits is set, in the shape of `places`."""
    return word & (np.uint32(1) << places.astype(np.uint32)) != 0


def unpacked(words: Array) -> Array:
    """From [word] to flags, [word, 32]."""
    return (words[:, None] >> lax.broadcasted_iota(jnp.uint32, (len(words), 32), 1)) & 1 != 0


def as_word(flags: Array) -> Array:
    """From [..., up to 32], with the first flag as the lowest bit."""
    values = np.broadcast_to(np.uint32(1) << np.arange(flags.shape[-1], dtype=np.uint32), flags.shape)
    return jnp.sum(jnp.where(flags, values, 0), axis=-1, dtype=jnp.uint32)


def count(word: Array) -> Array:
    return lax.population_count(word).astype(jnp.int32)


def place_of_nth(word: Array, rank: Array) -> Array:
    """The place of the set bit that has `rank` set bits below it, by bisection."""
    place = jnp.zeros_like(word)
    for width in 16, 8, 4, 2, 1:
        in_lower_half = count((word >> place) & np.uint32(2**width - 1))
        is_higher = rank >= in_lower_half
        rank = jnp.where(is_higher, rank - in_lower_half, rank)
        place = jnp.where(is_higher, place + width, place)
    return place.astype(jnp.int32)


def reversed_bits(word: Array) -> Array:
    for width, mask in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF):
        word = ((word & np.uint32(mask)) << width) | ((word >> width) & np.uint32(mask))
    return word
