"""Random keys that are nearly free to derive, on Philox4x32-7.

Philox (Salmon, Moraes, Dror and Shaw, 2011) turns a 64-bit key and a 128-bit counter into four random words.
Seven rounds pass BigCrush. One of our keys is six words,

    run (2)    the Philox key
    step (2)   the first half of the counter
    path (2)   the second half: a hash of the splits and folds that led to this key

Splitting changes the path alone. Inside a step the path is a constant, so the compiler does that work and only a
draw costs anything. Four sibling keys that each draw one word take the four words of a single block.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

WORDS = 6
_ROUNDS = 7
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
# The last two bits of the path say which of a block's four words is this key's.
_SLOT_MASK = np.uint32(3)
_ZERO = np.uint32(0)


@jax.jit
def philox(key: Sequence[Any], counter: Sequence[Any]) -> list[Array]:
    """The block of four words for two key words and four counter words, all uint32 and broadcast together."""
    first_key, second_key, a, b, c, d = jnp.broadcast_arrays(*key, *counter)
    multiplier_a, multiplier_c = (jnp.full_like(a, multiplier) for multiplier in _MULTIPLIERS)
    for round_ in range(_ROUNDS):
        first_increment, second_increment = (np.uint32(round_ * increment % 2**32) for increment in _KEY_INCREMENTS)
        a, b, c, d = (
            lax.bitwise_xor(lax.mulhi(multiplier_c, c), lax.bitwise_xor(b, lax.add(first_key, first_increment))),
            lax.mul(multiplier_c, c),
            lax.bitwise_xor(lax.mulhi(multiplier_a, a), lax.bitwise_xor(d, lax.add(second_key, second_increment))),
            lax.mul(multiplier_a, a),
        )
    return [a, b, c, d]


def fold_in_words(words: Array, data: Any) -> Array:
    """The words of the child keys numbered `data`, as [*data.shape, word]."""
    *run_and_step, path_low, path_high = jnp.unstack(words)
    data = jnp.asarray(data, jnp.uint32)
    # Four consecutive children get the same hash, and differ only in their slot.
    path_low, path_high, _, _ = philox((_ZERO, _ZERO), (path_low, path_high, data >> 2, _ZERO))
    path_high = (path_high & ~_SLOT_MASK) | (data & _SLOT_MASK)
    return jnp.stack(jnp.broadcast_arrays(*run_and_step, path_low, path_high), axis=-1)


def split_words(words: Array, shape: tuple[int, ...]) -> Array:
    return fold_in_words(words, lax.iota(np.uint32, math.prod(shape)).reshape(shape))


def draw_words(words: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    """Random unsigned integers of `bit_width` bits."""
    *run, step_low, step_high, path_low, path_high = jnp.unstack(words)
    word_count = math.prod(shape) * (2 if bit_width == 64 else 1)
    if word_count == 1:
        # Siblings compute the same block, so the compiler computes it once. Each takes the word in its slot.
        block = philox(run, (step_low, step_high, path_low, path_high & ~_SLOT_MASK))
        is_odd_slot = (path_high & 1) != 0
        is_upper_slot = (path_high & 2) != 0
        upper_word = lax.select(is_odd_slot, block[3], block[2])
        lower_word = lax.select(is_odd_slot, block[1], block[0])
        bits = lax.select(is_upper_slot, upper_word, lower_word)
    else:
        # From 1, since the block at offset 0 is shared with the siblings.
        offsets = lax.iota(np.uint32, math.ceil(word_count / 4)) + 1
        bits = jnp.concatenate(philox(run, (step_low, step_high, path_low + offsets, path_high)))[:word_count]
    if bit_width == 64:
        low, high = jnp.unstack(bits.reshape(*shape, 2).astype(np.uint64), axis=-1)
        return low | high << np.uint64(32)
    return bits.reshape(shape).astype(f"uint{bit_width}")


def _seed_words(seed: Array) -> Array:
    return jnp.concatenate([run_words(jax.random.key(seed)), jnp.zeros(WORDS - 2, jnp.uint32)])


# Makes these a kind of key that all of `jax.random` accepts.
IMPL: Any = jax.extend.random.define_prng_impl(
    key_shape=(WORDS,),
    seed=_seed_words,
    split=split_words,
    random_bits=draw_words,
    fold_in=fold_in_words,
    name="jaxrl_philox",
    tag="jaxrl",
)


def run_words(key: Array) -> Array:
    """The two words that identify the run of any JAX key."""
    data = jax.random.key_data(key)
    if data.shape == (2,):
        return data
    run: Sequence[Any] = (_ZERO, _ZERO)
    # A longer key is hashed down to two words, four words at a time.
    for counter in jnp.pad(data, (0, -len(data) % 4)).reshape(-1, 4):
        run = philox(run, list(counter))[:2]
    return jnp.stack(run)


def key_at(run: Array, step_low: Any, step_high: Any, purpose: int, index: Any = 0) -> Array:
    """Keys of one step of one run, of the shape of `index`, with no hashing.

    `purpose`, from 0 to 15, separates the random streams of one step. Each four consecutive indices are siblings.
    """
    path = np.uint32(purpose << 28), index
    words = [jnp.asarray(word, jnp.uint32) for word in (*jnp.unstack(run), step_low, step_high, *path)]
    return jax.random.wrap_key_data(jnp.stack(jnp.broadcast_arrays(*words), axis=-1), impl=IMPL)


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_numbers(value: Any) -> Any:
    """A key's words, or any other array as it is."""
    return jax.random.key_data(value) if is_key(value) else value


def is_ours(dtype: Any) -> bool:
    """Whether this is the dtype of the Philox keys defined here."""
    return dtype == jax.random.key_dtype(IMPL)


def unchanged(key: Array) -> Array:
    """In place of `as_threefry`, for code that takes any kind of key."""
    return key


def as_threefry(key: Array) -> Array:
    """Keys of JAX's default kind, drawn from these, for the code that takes no other."""
    draw = functools.partial(jax.random.bits, shape=(2,), dtype=jnp.uint32)
    for _ in key.shape:
        draw = jax.vmap(draw)  # type: ignore[assignment]
    return jax.random.wrap_key_data(draw(key), impl="threefry2x32")
