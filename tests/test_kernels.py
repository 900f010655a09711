"""The lane program against `vmap`, on steps that have nothing to do with learning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_steps
from conftest import on_cpu
from jax import lax

from jaxrl.core import keys
from jaxrl.kernels import cpu, parts, schedule, xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.program import Repetition, build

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
        jnp.log2(2 + unit), jnp.cbrt(x), jnp.arcsinh(x), jnp.arccosh(2 + unit), jnp.arctanh(unit),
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
        jnp.searchsorted(jnp.cumsum(jnp.abs(table[:, 0])) - 2, x), jnp.nonzero(x > 0, size=3)[0],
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


def one_at_a_time(repetition):
    """Under `vmap`, a loop inside another runs even for the runs that have left the outer one."""
    step, params, _, carry, steps, _ = repetition
    return lax.map(lambda run: lax.fori_loop(0, steps, lambda _, carry: step(run[0], carry), run[1]), (params, carry))


def agree(repeat, step, p, carry, count, reference=xla.repeat, is_done=None):
    actual, expected = (
        jax.jit(lambda p, carry, way=way: way(Repetition(step, p, (True,), carry, count, is_done)))(p, carry)
        for way in (repeat, reference)
    )
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)
    return actual


@pytest.mark.parametrize("function", [arithmetic, integers, shapes, reads, control, randomness])
@pytest.mark.slow
def test_operations_agree_with_vmap(repeat, function):
    p, *state = inputs()
    carry = state, jnp.zeros_like(jax.eval_shape(jax.vmap(function), p, *state))
    _, results = agree(repeat, lambda p, carry: (carry[0], function(p, *carry[0])), p, carry, 1)
    assert np.unique(results).size > 20


@pytest.mark.parametrize("rows", [4, 40, 100], ids=["small", "on chip", "in global memory"])
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.slow
def test_writes_agree_with_vmap(repeat, name, rows):
    def step(p, carry):
        x, i, table = carry
        return jnp.roll(x, 1), i - 1, WRITES[name](p, x, i, table)

    p, *carry = inputs(rows)
    assert not np.array_equal(agree(repeat, step, p, tuple(carry), 3)[2], carry[2])


def chase(p, x, i, t):
    """Follows the table's own entries until they fall below a bound, marking its way."""

    def follow(state):
        row, t = state
        return (row + jnp.argmax(t[row]) + 1) % len(t), t.at[row, 0].add(-1.0)

    return lax.while_loop(lambda state: state[1][state[0], 0] > -p, follow, (i % len(t), t))[1]


def nested(p, x, i, t):
    def outer(row, t):
        return lax.fori_loop(0, row % 3, lambda column, t: t.at[row + i, column].add(t[row, 0] * p), t)

    return lax.fori_loop(0, i % 5, outer, t)


def sweeps(p, x, i, t):
    successors = (7 * np.arange(t.size).reshape(t.shape) + 1) % len(t)
    return lax.fori_loop(0, i % 4, lambda _, t: x[0] + p * t.max(axis=1)[successors], t)


def counted(p, x, i, t):
    return lax.fori_loop(0, i % 4, lambda row, t: t.at[row, 1].add(p), t)


def spread(t, _):
    padded = jnp.pad(t, 1)
    return (t + padded[2:, 1:-1] + padded[:-2, 1:-1] + jnp.roll(t, 1, 1) + jnp.roll(t, -1, 1)) / 5


def scanned(p, x, i, t):
    _, rows = lax.scan(lambda total, row: (p * total + row, total), x[:3], t, reverse=True)
    return rows


LOOPS = {
    "while": chase,
    "nested": nested,
    "whole sweeps": sweeps,
    "a long scan": scanned,
    "a branch": lambda p, x, i, t: lax.cond(x[0] > 0, lambda: counted(p, x, i, t), lambda: t.at[i, 0].set(p)),
    "the table as it was": lambda p, x, i, t: (new := counted(p, x, i, t)).at[0, 0].set(t[new[1, 1].astype(int), 1]),
    "reductions": lambda p, x, i, t: (t / jnp.abs(t).sum() + t.max(0)[None]).at[jnp.argmin(t[:, 0]), 1].set(t.std()),
    "shifts": lambda p, x, i, t: functools.reduce(spread, range(12), t),
    "running sums": lambda p, x, i, t: jnp.cumsum(t, 0) / len(t) + lax.cummax(t, 1)[::-1],
    "products": lambda p, x, i, t: t + jnp.outer(t @ x[:3], t[:, 0] @ t) / t.size,
}


@pytest.mark.parametrize("rows", [4, 100], ids=["small", "large"])
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow
def test_loops_agree_with_each_run_alone(repeat, name, rows):
    def step(p, carry):
        x, i, table = carry
        return jnp.roll(x, 1), i - 1, LOOPS[name](p, x, i, table)

    p, *carry = (array[:19] for array in inputs(rows))
    assert not np.array_equal(agree(repeat, step, p, tuple(carry), 2, one_at_a_time)[2], carry[2])


def test_an_endless_loop_does_not_run_where_it_is_not_reached(repeat):
    def doubled(start):
        return lax.while_loop(lambda y: y < 100, lambda y: 2 * y, start)

    def step(_, carry):
        start, _, _ = carry
        in_loop = lax.fori_loop(0, start, lambda _, total: total + doubled(start), 0)
        return start, in_loop, lax.cond(start > 0, doubled, lambda _: -1, start)

    starts = jnp.array([0, 1, 0, 3])
    _, in_loop, in_branch = jax.jit(lambda carry: repeat(Repetition(step, (), (), carry, 1)))((starts,) * 3)
    assert (in_loop.tolist(), in_branch.tolist()) == ([0, 128, 0, 576], [-1, 128, -1, 192])


@pytest.mark.parametrize("lanes", [4, 8, 32])
def test_the_number_of_lanes_changes_nothing(lanes):
    def step(p, carry):
        x, i, table = carry
        return jnp.sin(x) + table[i, 0], i - 1, chase(p, x, i, WRITES["a swap"](p, x, i, table))

    p, *carry = inputs()
    agree(functools.partial(on_cpu, lanes=lanes), step, p, tuple(carry), 2)


def test_a_run_that_is_done_stands_still(repeat):
    def step(p, carry):
        x, i, table = carry
        return x, i + 1, counted(p, x, i, table)

    p, *carry = inputs(12)
    _, i, _ = agree(repeat, step, p, tuple(carry), 9, is_done=lambda p, carry: carry[1] >= 3)
    np.testing.assert_array_equal(i, np.clip(3, carry[1], carry[1] + 9))


def fading(p, x, i, t, z):
    z = z.at[i * i, 1].add(x[1])
    return (t + x[2] * z).at[i, 0].add(p), jnp.where(x[0] > 1.5, 0, p * 1e-8) * z


SPARSE = {
    "fading": fading,
    "an infinite factor": lambda p, x, i, t, z: fading(p, x.at[2].set(jnp.where(i == 7, jnp.inf, x[2])), i, t, z),
    "read at once": lambda p, x, i, t, z: (t - z * t[i, 0], z.at[i + 1].set(x[:3] * z[i, 0] + 1) * p),
    "many entries written": lambda p, x, i, t, z: (
        (t + x[2] * z).at[i, 1].add(p),
        z.at[i % 3, 0].add(x[0]).at[i % 2, 0].add(z[i, 1]).at[i + 2, 1].set(t[i, 1]) * p,
    ),
    "by a mask": lambda p, x, i, t, z: (t + z, z * p + jnp.where(jnp.arange(z.size) == 9 * i, p, 0).reshape(z.shape)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_pass_over_live_entries_gives_exactly_what_a_full_one_gives(repeat, name, monkeypatch):
    def step(p, carry):
        x, i, *tables = carry
        return jnp.roll(x, 1), i - 1, *SPARSE[name](p, x, i, *tables)

    p, x, i, table = (array[:17] for array in inputs(30))
    repetition = Repetition(step, p, (True,), (x, i, table, np.where(table > 1, table, 0)), 14)
    results = []
    for least in 100, 90:
        monkeypatch.setattr("jaxrl.kernels.sparsity.MIN_ENTRIES", least)
        loops = [each.loop for each, depth in schedule.walk(build(repetition, cpu.TARGET).statements)
                 if depth and isinstance(each, schedule.For)]  # fmt: skip
        assert any(loop.count.equals(30) for loop in loops) == (least == 100)
        results.append(jax.jit(lambda: repeat(repetition))())
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_runs_take_an_occasional_pass_one_at_a_time():
    def step(p, carry):
        x, i, table = carry
        table = jnp.where(x[0] > 0, p * table + x[1], table).at[i, 0].add(table[i + 1, 2])
        return jnp.roll(x, 1), i + 1, jax.lax.optimization_barrier(table.at[i * i, 1].add(1))

    p, *carry = inputs(100)
    assert cpu._passes_run_by_run(build(Repetition(step, p, (True,), tuple(carry), 1), cpu.TARGET))
    agree(on_cpu, step, p, tuple(carry), 9, is_done=lambda p, carry: carry[1] >= 6)


def test_a_long_sum_keeps_its_accuracy():
    total, _ = cpu.repeat(
        Repetition(lambda p, c: (c[1].sum(), c[1]), (), (), (jnp.zeros(1), jnp.full((1, 10**6), 0.1)), 1)
    )
    # Added one by one, these come to 100,958.
    assert total[0] == pytest.approx(10**5, rel=2e-5)


@pytest.mark.parametrize("name", ["exp", "tanh", "log", "log1p", "sin", "cos"])
def test_the_cpus_elementary_functions_are_within_3_units_in_the_last_place(name):
    rng = np.random.default_rng(0)
    special = [0, 1, np.inf, np.nan, 88.7, 88.8, 87.3, 1e5, 1e30, 3e38, *(np.pi / 2 * np.arange(1, 50))]
    x = np.concatenate([np.exp(rng.uniform(-30, 15, 20_000)), rng.uniform(0, 8, 20_000), special])
    x = np.concatenate([x, -x]).astype(np.float32)
    actual = cpu.repeat(Repetition(lambda p, x: getattr(jnp, name)(x), (), (), jnp.asarray(x), 1))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(float)).astype(np.float32)
    is_normal = np.isfinite(expected) & (np.abs(expected) > 1e-37)
    np.testing.assert_array_max_ulp(actual[is_normal], expected[is_normal], 3)
    np.testing.assert_allclose(actual[~is_normal], expected[~is_normal], atol=2e-37)


def statements(function, rows):
    p, *carry = inputs(rows)
    repetition = Repetition(lambda p, c: (c[0], c[1], function(p, *c)), p, (True,), tuple(carry), 1)
    return [statement for statement, _ in schedule.walk(build(repetition, cpu.TARGET).statements)]


@pytest.mark.parametrize("function", [WRITES["either of two"], chase, nested, LOOPS["a branch"]])
def test_a_step_on_some_entries_neither_copies_nor_goes_through_the_table(function):
    found = statements(function, 3000)
    assert len(found) == len(statements(function, 30))
    assert not any(each.table.is_scratch for each in found if isinstance(each, schedule.Store))


@pytest.mark.parametrize(
    "tables",
    [
        lambda due, t, u: (t, lax.cond(due, lambda: t, lambda: u)),
        lambda due, t, u: (t, lax.cond(~due, lambda: u, lambda: t.at[0].set(1.0))),
        lambda due, t, u: lax.cond(due, lambda: (u, t), lambda: (t, u)),
        lambda due, t, u: (t, jnp.where(due, (t + u) / 2, u)),
    ],
)
def test_a_table_that_is_seldom_replaced_gets_a_pass_only_then(repeat, tables):
    def step(p, carry):
        x, i, t, u = carry
        return x, i + 1, *tables(i % 4 == 0, t.at[i].add(p[None]), u)

    p, x, i, table = inputs()
    agree(repeat, step, p, (x, i, table, -table), 5)
    program = build(Repetition(step, p, (True,), (x, i, table, table), 1), cpu.TARGET)
    inner = [each for each, depth in schedule.walk(program.statements) if depth == 1 and isinstance(each, schedule.For)]
    assert inner and all(each.loop.is_branch for each in inner)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_draws_in_64_bits_are_fused(dtype):
    def step(_, carry):
        key = keys.key_at(carry[0], 0, 0, 0)
        return carry[0] + 1, (jax.random.uniform if dtype == "float64" else below_2_to_40)(key, (3,))

    def below_2_to_40(key, shape):
        return jax.random.randint(key, shape, 0, 2**40)

    with jax.enable_x64(True):
        carry = jnp.arange(10, dtype=jnp.uint32).reshape(5, 2), jnp.zeros((5, 3), dtype)
        results = [
            jax.jit(lambda way=way: way(Repetition(step, (), (), carry, 2)))() for way in (cpu.repeat, xla.repeat)
        ]
    np.testing.assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda p, x: jnp.sort(x), r"'sort', at test_kernels.py:\d+"),
        (lambda p, x: (x.reshape(100, 10) @ jnp.ones((10, 100)))[:10].ravel(), "100,000 terms"),
        (lambda p, x: x.astype(jnp.bfloat16).astype(x.dtype), "bfloat16"),
        (lambda p, x: x + jax.random.uniform(jax.random.key(0)), "random key"),
    ],
)
def test_what_cannot_run_as_lanes_is_named(step, named):
    with pytest.raises(Unsupported, match=named):
        build(Repetition(step, jnp.ones(2), (True,), jnp.ones((2, 1000)), 1), cpu.TARGET)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_random_steps_agree_with_vmap(repeat, seed):
    types = random_steps.ALL_TYPES if repeat is on_cpu else random_steps.WIDE_TYPES
    assert random_steps.agrees(seed, repeat, types)


def test_a_stand_in_does_not_leak_through_jits_cache():
    part = parts.replaceable(lambda x: x + 1)
    jitted = jax.jit(part)
    assert jitted(0) == 1
    for _ in range(2):
        with parts.replacing({part: lambda x: x + 2}) as used:
            assert jitted(0) == 2 and used
        assert jitted(0) == 1
