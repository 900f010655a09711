"""The lane program against `vmap`, on steps that have nothing to do with learning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_steps
from conftest import lanes_of_any_size
from jax import lax

from jaxrl.core import keys
from jaxrl.kernels import parts, xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.program import build, topological_order

RUNS = 131
LOOKUP = np.arange(300, dtype=np.float32) ** 0.5


def arithmetic(p, x, i, table):
    unit = jnp.tanh(x) * 0.99
    parts = [
        jnp.exp(unit), jnp.log1p(unit), jnp.expm1(unit), jnp.sin(x) * jnp.cos(x), jnp.tan(unit), jnp.floor(3 * x),
        jnp.ceil(x), jnp.round(4 * x), lax.round(x), jnp.sign(x), jnp.abs(x) ** p, x**3, (2 + unit) ** -2, x % 0.7,
        jax.nn.sigmoid(x), jax.nn.relu(x), lax.erf(x), lax.erf_inv(unit), jnp.arctan2(x, p), jnp.arcsin(unit),
        jnp.clip(x, -p, p), jnp.where(jnp.isfinite(1 / jnp.floor(x)), 1.0, 2.0), jnp.sqrt(2 + unit), jnp.square(x),
        lax.rem(x * 2.0**40, p), lax.rem(x, jnp.inf), jnp.nan_to_num(jnp.sign(jnp.sqrt(x)), nan=5.0),
    ]  # fmt: skip
    return jnp.stack(parts)


def integers(p, x, i, table):
    word = i.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    casts = jnp.stack([x[0] * 5, x[1] * 1e12, jnp.log(x[2]) * 0]).astype(jnp.int32)
    flags = jnp.stack([i.astype(bool), ~(i > 2), (i > 0) ^ (x[0] > 0), word > np.uint32(2**31)])
    words = jnp.stack([word >> 7, word % 1001, word // 3, lax.mulhi(word, word), jnp.minimum(word, 2**30)])
    small = jnp.stack([i // 3, i % 3, -i >> 1, i << 2, ~i, jnp.abs(i), i & 6, lax.div(i, 2), lax.mulhi(i, -(2**30))])
    return jnp.concatenate([casts, flags, words % 4093, small], dtype=jnp.int32)


def shapes(p, x, i, table):
    grid = x.reshape(2, 3)
    parts = [
        grid.T @ grid, jnp.einsum("ab,ab->a", grid, grid), jnp.pad(grid, ((1, 0), (0, 2))), lax.pad(x, p, [(-1, 1, 1)]),
        grid[::-1, ::2], jnp.tile(x[:2], 2), jnp.roll(x, 2), jnp.cumsum(grid, 1), lax.cummax(x, reverse=True),
        grid.max(0), grid.prod(), jnp.argmin(grid, 1), jnp.argmax(jnp.sqrt(x)), jnp.any(grid > 1, 0), jax.nn.softmax(x),
        jax.grad(lambda x: jax.nn.log_softmax(x)[i % 6])(x), jnp.full((2, 2), p) * 2, jax.nn.one_hot(i, 5),
    ]  # fmt: skip
    return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=float)


def reads(p, x, i, table):
    pair = jnp.stack([i, 2 - i])
    parts = [
        table[i], table[i, i], table[pair, pair], table[3], table[:2, i], x[i], x[pair], jnp.asarray(LOOKUP)[9 * i],
        (LOOKUP * p)[i * i], table.at[pair, 1].get(mode="fill", fill_value=7), lax.dynamic_slice(table, (i, i), (2, 2)),
        jnp.take_along_axis(x.reshape(2, 3), pair[:, None] % 3, 1), table.at[i, 1].add(1.0)[2], table.reshape(-1)[i],
        x.at[i].set(5.0), x.at[pair].mul(2.0), jnp.sort(LOOKUP * p)[i],
    ]  # fmt: skip
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def control(p, x, i, table):
    total, partial = lax.scan(lambda total, each: (total * p + each, total), 0.0, x, reverse=True)
    chosen = lax.switch(i, [lambda: x[0], lambda: x[1] * p, lambda: table[i, 0]])
    looped = lax.fori_loop(0, 3, lambda k, y: y * x[k], lax.cond(i > 1, jnp.sin, jnp.cos, x[0]))
    return jnp.concatenate([partial, jnp.stack([total, chosen, looped])])


def randomness(p, x, i, table):
    key = keys.key_at(jnp.stack([i, 2 * i]).astype(jnp.uint32), (x[0] > 0).astype(jnp.uint32), 0, 0)
    many = jax.random.split(key, 9)
    parts = [
        jax.random.uniform(many[0]), jax.random.normal(many[1], (5,)), jax.random.randint(many[2], (), 0, 7),
        jax.random.bernoulli(many[3], p), jax.random.categorical(many[4], x), jax.random.choice(many[5], x),
        jax.random.uniform(jax.random.fold_in(many[6], i)), jax.vmap(jax.random.uniform)(many[7:]),
        jax.random.exponential(many[i % 9]), jax.vmap(jax.random.uniform)(jnp.tile(many[:2], 2)),
    ]  # fmt: skip
    return jnp.concatenate([jnp.ravel(part) for part in parts], dtype=float)


WRITES = {
    "one entry": lambda p, x, i, t: t.at[i, i % 3].add(x[0]),
    "the same entry twice": lambda p, x, i, t: t.at[jnp.stack([i, i, 1]), 0].add(x[:3]).at[1, i].max(p),
    "a row": lambda p, x, i, t: lax.dynamic_update_slice(t, x[None, :3], (i, 0)),
    "a swap": lambda p, x, i, t: t.at[i].set(t[i + 1]).at[i + 1].set(t[i]),
    "either of two": lambda p, x, i, t: jnp.where(x[0] > 0, t.at[i, 0].set(1.0), t.at[2, 0].add(p).at[i, 1].mul(2)),
    "all entries": lambda p, x, i, t: (t * p + t[i, 0]).at[i, 2].add(1.0),
    "all or none": lambda p, x, i, t: jnp.where(x[0] > 0, 0.0, t + jnp.zeros_like(t).at[i].set(x[:3])),
}


def inputs(rows=40):
    rng = np.random.default_rng(0)
    p = rng.uniform(0.1, 0.9, RUNS).astype(np.float32)
    x, table = (rng.normal(size=(RUNS, *shape)).astype(np.float32) for shape in [(6,), (rows, 3)])
    return p, x, rng.integers(-rows - 5, rows + 5, RUNS).astype(np.int32), table


def agree(repeat, step, p, carry, count):
    actual, expected = (
        jax.jit(lambda p, carry, way=way: way(step, p, (True,), carry, jnp.int32(count)))(p, carry)
        for way in (repeat, xla.repeat)
    )
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)
    return actual


@pytest.mark.parametrize("function", [arithmetic, integers, shapes, reads, control, randomness])
def test_operations_agree_with_vmap(repeat, function):
    p, *state = inputs()
    shape = jax.eval_shape(jax.vmap(function), p, *state)

    def in_pieces(array):
        """Small enough for registers. A larger result would be a table that is rewritten whole."""
        return jnp.array_split(array.ravel(), 1 + array.size // 64)

    carry = state, jax.vmap(in_pieces)(jnp.zeros(shape.shape, shape.dtype))
    _, results = agree(repeat, lambda p, carry: (carry[0], in_pieces(function(p, *carry[0]))), p, carry, 1)
    assert np.unique(np.concatenate(results, axis=1)).size > 20


@pytest.mark.parametrize("rows", [4, 40, 100], ids=["small", "on chip", "in global memory"])
@pytest.mark.parametrize("name", WRITES)
def test_writes_agree_with_vmap(repeat, name, rows):
    def step(p, carry):
        x, i, table = carry
        return jnp.roll(x, 1), i - 1, WRITES[name](p, x, i, table)

    p, *carry = inputs(rows)
    assert not np.array_equal(agree(repeat, step, p, tuple(carry), 3)[2], carry[2])


def test_a_step_on_a_table_does_not_grow_with_it():
    def operations(rows):
        p, *carry = inputs(rows)
        program = build(lambda p, c: (c[0], c[1], WRITES["either of two"](p, *c)), p, (True,), tuple(carry))
        assert not program.rewrites
        return len(topological_order(program.roots))

    assert operations(30) == operations(3000)


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda p, x: jnp.sort(x), "'sort'"),
        (lambda p, x: lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, x), "'while'"),
        (lambda p, x: x / x.sum(), "1,000 values"),
        (lambda p, x: x + jax.random.uniform(jax.random.key(0)), "random key"),
    ],
)
def test_what_cannot_run_as_lanes_is_named(step, named):
    with pytest.raises(Unsupported, match=named):
        build(step, jnp.ones(2), (True,), jnp.ones((2, 1000)))


# The one left out rewrites a whole table, which lanes under XLA do not do.
@pytest.mark.parametrize("seed", sorted(set(range(31)) - {22}))
@pytest.mark.slow
def test_random_steps_agree_with_vmap(repeat, seed):
    types = random_steps.ALL_TYPES if repeat is lanes_of_any_size else random_steps.WIDE_TYPES
    assert random_steps.agrees(seed, repeat, types)


def test_a_stand_in_does_not_leak_through_jits_cache():
    part = parts.replaceable(lambda x: x + 1)
    jitted = jax.jit(part)
    assert jitted(0) == 1
    for _ in range(2):
        with parts.replacing({part: lambda x: x + 2}) as used:
            assert jitted(0) == 2 and used
        assert jitted(0) == 1
