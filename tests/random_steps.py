"""Random steps, each from a seed, for holding the lane program to plain JAX.

`python tests/random_steps.py FIRST COUNT` tries many, and prints those that disagree. Add `emulated` to run them as
GPU kernels in the emulator.
"""

import collections
import functools
import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.core import keys, resources
from jaxrl.kernels import xla
from jaxrl.kernels.graph import Unsupported
from jaxrl.kernels.program import Repetition

RUNS, STEPS = 32, 3
WIDE_TYPES = ["bool", "int32", "uint32", "float32"]
ALL_TYPES = [*WIDE_TYPES, "int32", "float32", "int8", "uint8", "int16"]
SHAPES = [(), (), (1,), (2,), (3,), (5,), (0,), (2, 3), (3, 1), (2, 0), (2, 2, 2)]
TABLES = [(12,), (20,), (9, 3), (80,), (30, 4), (3, 40), (300,)]


class Writer:
    """Writes one step. Floats stay small multiples of a quarter, or not finite, so that no order of sums rounds."""

    def __init__(self, seed, types, values, key, depth=0):
        self.depth = depth
        self.rng, self.types, self.values, self.key = random.Random(seed), types, list(values), key
        self.pick = self.rng.choice

    def constant(self, shape, dtype):
        return numbers(np.random.default_rng(self.rng.getrandbits(32)), shape, dtype)

    def array(self, least_ndim=0, filled=False):
        fitting = [each for each in self.values if each.ndim >= least_ndim and (each.size or not filled)]
        return self.pick(fitting[-4:] if self.rng.random() < 0.5 else fitting)

    def small(self, least_ndim=0, filled=False):
        """Or, at times, large enough to need a loop."""
        value = self.array(least_ndim, filled)
        if value.size <= 24 or (value.size <= 300 and self.rng.random() < 0.5):
            return value
        return value[self.rng.randrange(min(3, len(value))) :: 7][:8, ...]

    def shaped(self, shape, dtype):
        """Of any origin: a constant, a broadcast scalar, or other values rearranged."""
        kind = self.rng.random()
        if kind < 0.15:
            return jnp.asarray(self.constant(shape, dtype))
        if kind < 0.4:
            return jnp.broadcast_to(cast(self.entry(), dtype), shape)
        return jnp.resize(cast(self.small(filled=True), dtype), shape)

    def entry(self):
        value = self.array(filled=True)
        return value[tuple(self.rng.randrange(length) for length in value.shape)]

    def like(self, value):
        return self.shaped(value.shape, value.dtype)

    def index(self, shape=()):
        """Often out of range, or negative."""
        types = [each for each in self.types if "int" in each]
        # JAX cannot index an axis with a type too narrow for its length.
        longest = max(length for value in self.values for length in (0, *value.shape))
        index = self.shaped(shape, self.pick([each for each in types if np.iinfo(each).max >= longest]))
        return self.pick([index, index % 3, index % 7 - 3, jnp.clip(index, 0, 1)])

    def place(self, value):
        parts = [lambda: self.index(), lambda: self.index((2,)), lambda: 0, lambda: slice(1, 3), lambda: -1]
        if self.rng.random() < 0.2:
            return self.index((self.pick([0, 40 if value.size <= 8 * len(value) else 2]),))
        return tuple(self.pick(parts)() for _ in range(self.rng.randint(1, value.ndim)))

    def arithmetic(self):
        first = self.array()
        functions = [jnp.add, jnp.multiply, jnp.minimum, jnp.maximum, jnp.less, jnp.equal, jnp.greater_equal]
        if first.dtype != bool:
            functions += [jnp.subtract, jnp.not_equal, lambda a, b: -a, lambda a, b: abs(a), lambda a, b: jnp.sign(a)]
            functions += [lambda a, b: a ** self.pick([0, 2, 3]), lambda a, b: jnp.clip(a, b, self.like(a))]
        if first.dtype == "float32":
            functions += [lambda a, b: jnp.floor(a), lambda a, b: jnp.round(a), lambda a, b: jnp.isfinite(a)]
            functions += [lambda a, b: a / 2, lambda a, b: jnp.isnan(a), lambda a, b: a % 1.5]
        else:
            functions += [jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, lambda a, b: ~a]
        if jnp.issubdtype(first.dtype, jnp.integer):
            # XLA itself gives 0 / 0 as either 1 or −1.
            functions += [lambda a, b: (a | 1) // b, lambda a, b: lax.div(a | 1, b), jnp.remainder, lax.rem]
            functions += [jnp.left_shift, jnp.right_shift]
            functions += [lax.shift_right_logical, lax.shift_right_arithmetic]
        return self.pick(functions)(first, self.like(first))

    def conversion(self):
        value = self.array()
        if value.dtype in ("int32", "uint32") and self.rng.random() < 0.3:
            return lax.bitcast_convert_type(value, self.pick(["int32", "uint32"]))
        return cast(value, self.pick(self.types))

    def selection(self):
        value = self.array()
        if self.rng.random() < 0.2:
            return lax.select_n(self.shaped((), "int32") % 3, value, self.like(value), self.like(value))
        return jnp.where(self.shaped(self.pick([(), value.shape]), "bool"), value, self.like(value))

    def reduction(self):
        value = self.small(1)
        axis = self.pick([None, *range(value.ndim)])
        functions = [jnp.sum, jnp.any, jnp.all, jnp.count_nonzero, jnp.cumsum]
        functions += [lambda a, axis: jnp.max(a, axis, initial=self.constant((), a.dtype))]
        functions += [lambda a, axis: jnp.min(a, axis, initial=self.constant((), a.dtype), where=a != self.like(a))]
        if value.size:
            functions += [jnp.max, jnp.min, jnp.argmax, jnp.argmin]
        if value.dtype != "float32":
            functions += [jnp.prod, jnp.cumprod, jnp.bitwise_and.reduce, jnp.bitwise_or.reduce, jnp.bitwise_xor.reduce]
        if value.dtype != bool:
            functions += [lambda a, axis: self.pick([lax.cummax, lax.cummin])(a, axis or 0, self.pick([False, True]))]
        return self.pick(functions)(value, axis=axis)

    def product(self):
        value = self.small(1)
        value = jnp.nan_to_num(value, posinf=1, neginf=-1) if value.dtype == "float32" else value
        other = self.shaped((value.shape[-1], *self.pick([(), (2,), (0,)])), value.dtype)
        return value @ (jnp.nan_to_num(other, posinf=1, neginf=-1) if value.dtype == "float32" else other)

    def rearrangement(self):
        value = self.small(1)
        functions = [jnp.ravel, jnp.transpose, jnp.flip, lambda a: a[1:], lambda a: a[::2], lambda a: a[:0]]
        functions += [lambda a: jnp.concatenate([a, self.like(a)]), lambda a: jnp.stack([a, self.like(a)], -1)[:2]]
        functions += [
            lambda a: jnp.pad(a[:2], 1),
            lambda a: jnp.roll(a, self.pick([1, self.shaped((), "int32") % 5]), 0),
        ]
        functions += [lambda a: a[None], lambda a: jnp.tile(a[:2], 2), lambda a: jnp.split(a, [1 % (len(a) + 1)])[1]]
        return self.pick(functions)(value)

    def read(self):
        value = self.array(1, filled=True)
        if self.rng.random() < 0.25:
            sizes = [self.rng.randint(0, min(length, 2)) for length in value.shape]
            return lax.dynamic_slice(value, list(self.index((value.ndim,))), sizes)
        if self.rng.random() < 0.15:
            value = self.small(1, filled=True)
            return jnp.take_along_axis(value, cast(self.index((2, *value.shape[1:])), "int32"), 0, fill_value=True)
        options = self.pick([{}, {"mode": "clip"}, {"mode": "fill", "fill_value": True}])
        return value.at[self.place(value)].get(**options)

    def write(self, value=None, exact=False):
        """With `exact`, no float is rounded however often the write is repeated."""
        value = self.array(1, filled=True) if value is None else value
        if self.rng.random() < 0.2:
            update = self.shaped(tuple(self.rng.randint(0, min(length, 2)) for length in value.shape), value.dtype)
            return lax.dynamic_update_slice(value, update, list(self.index((value.ndim,))))
        place = self.place(value)
        method = self.pick(["set", "set", "min", "max", *["add", "multiply"] * (value.dtype != bool)])
        if value.dtype == "float32" and method == "multiply" and (exact or not isinstance(place, tuple)):
            method = "add"
        # Which of two different values is set at one place is left open by JAX.
        shape = () if method == "set" else jax.eval_shape(lambda: value[place]).shape
        return getattr(value.at[place], method)(self.shaped(shape, value.dtype), mode=self.pick([None, "clip", "drop"]))

    def control(self):
        value, other = self.array(), self.small(1, filled=True)
        first, second = self.like(value), cast(other.ravel()[:3], value.dtype)
        kind = self.rng.randrange(4)
        if kind == 0:
            return lax.cond(self.shaped((), "bool"), lambda: value, lambda: jnp.maximum(first, value))
        if kind == 1:
            return lax.switch(self.shaped((), "int32"), [lambda: value, lambda: first, lambda: value * first])
        if kind == 2:
            return lax.fori_loop(0, len(second), lambda at, found: jnp.minimum(found, second[at]), value)
        scanned = lax.scan(lambda last, x: (last + x, last), second[0], second, reverse=self.pick([False, True]))
        return self.pick(scanned)

    def body(self, carry):
        """From a counter and such a carry to the next carry. It is the same function however often it is traced."""
        seed, outside = self.rng.getrandbits(32), list(self.values)

        def body(counter, carry):
            key = jax.random.fold_in(self.key, counter)
            inner = Writer(seed, self.types, [*outside, counter, *carry], key, self.depth + 1)
            for _ in range(inner.rng.randint(0, 3)):
                inner.grow()
            return [inner.changed(value, carry) for value in carry]

        return body

    def changed(self, value, others):
        alike = [
            each
            for each in (*others, *self.values[-3:])
            if jax.typeof(each).str_short() == jax.typeof(value).str_short()
        ]
        options = [lambda: self.like(value), lambda: self.pick(alike)]
        options += [lambda: tamed(jnp.maximum(value, self.like(value)) * self.pick(alike))]
        if value.ndim and value.size:
            options += [lambda: self.write(value, exact=True)] * 3 + [lambda: jnp.flip(value)]
        return cast_exactly(self.pick(options)(), value)

    def loop(self):
        """It carries a table, and may read it as it was before. Some runs do not go round at all."""
        if self.depth > 1:
            return self.array()
        carry = [self.pick([each for each in self.values if each.size > 8]), self.array(), self.array()]
        carry = [cast_exactly(each, each) for each in carry]
        body, count = self.body(carry), self.shaped((), "int32") % 4
        kind = self.rng.randrange(5)
        if kind == 0:
            carry = lax.fori_loop(0, count, body, carry)
        elif kind == 1:
            place = self.shaped((), "int32")

            def goes_on(state):
                counter, (table, *_) = state
                return (counter < 3) & ((counter < count) | (table.ravel()[place + counter] != 0))

            _, carry = lax.while_loop(goes_on, lambda state: (state[0] + 1, body(*state)), (jnp.int32(0), carry))
        elif kind == 2:
            times = jnp.arange(self.pick([2, 35]))
            reverse = self.pick([False, True])
            carry, rows = lax.scan(lambda carry, time: (body(time, carry), carry[1]), carry, times, reverse=reverse)
            carry = [*carry, rows[self.shaped((), "int32")]]
        elif kind == 3:
            other = self.pick([lambda _, carry: carry, self.body(carry)])
            carry = lax.cond(
                self.shaped((), "bool"), lambda: lax.fori_loop(0, count, body, carry), lambda: other(count, carry)
            )
        else:
            # Under `vmap`, each copy of a loop ends by itself.
            counts = self.shaped((2,), "int32") % 3
            carry = jax.vmap(lambda count: lax.fori_loop(0, count, body, carry))(counts)
            carry = [each[self.shaped((), "int32")] for each in carry]
        table, *others = carry
        self.values += map(tamed, others)
        return table

    def randomness(self):
        key = self.key
        for _ in range(self.rng.randrange(3)):
            many = jax.random.split(key, 3)
            folded = jax.vmap(lambda key: jax.vmap(lambda n: jax.random.fold_in(key, n))(jnp.arange(2)))(many)
            options = [
                lambda many=many: many[self.shaped((), "int32") % 3],
                lambda many=many: many[::-1][1:][0],
                lambda folded=folded: folded.T.reshape(-1)[self.rng.randrange(6)],
                lambda key=key: jax.random.fold_in(key, self.shaped((), "uint32")),
                lambda many=many: jnp.where(self.shaped((), "bool"), many[0], many[1]),
                lambda many=many: jnp.stack([many[2], many[0]])[0],
                lambda key=key: jax.random.split(key, (2, 2))[1, 0],
            ]
            key = self.pick(options)()
        shape = self.pick(SHAPES)
        draws = [
            lambda key: jax.random.bits(key, shape, self.pick([each for each in self.types if "uint" in each])),
            lambda key: jax.random.randint(key, shape, -3, 9),
            lambda key: jax.random.bernoulli(key, 0.5, shape),
            lambda key: jnp.floor(8 * jax.random.uniform(key, shape)),
        ]
        draw = self.pick(draws)
        return self.pick([draw, lambda key: jax.vmap(draw)(jax.random.split(key, self.pick([0, 2])))])(key)

    def grow(self):
        kinds = [self.arithmetic] * 4 + [self.read, self.write, self.reduction] * 2
        kinds += [self.conversion, self.selection, self.product, self.rearrangement, self.control, self.randomness]
        kinds += [self.loop] * (1 if self.depth else 2)
        self.values.append(tamed(self.pick(kinds)()))


def cast(value, dtype):
    return tamed(value.astype(dtype))


def cast_exactly(value, like):
    """With no weak type, which a loop would not carry."""
    return lax.convert_element_type(value, np.dtype(like.dtype))


def tamed(value):
    if value.dtype != "float32":
        return value
    return jnp.where(jnp.isfinite(value), jnp.clip(jnp.floor(4 * value) / 4, -8, 8), value)


def numbers(rng, shape, dtype):
    """Mostly small, with the type's extremes among them."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "f":
        usual, rare = rng.integers(-20, 20, shape) / 4, [np.inf, -np.inf, np.nan, 0]
    else:
        usual, rare = rng.integers(-4 * (dtype.kind == "i"), 36, shape), [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    return np.where(rng.random(shape) < 0.06, rng.choice(rare, shape), usual).astype(dtype)


def problem(seed, types):
    """A step, its parameters with their flags, and a first carry."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shapes = [(2, 3), rng.choice(SHAPES), rng.choice(SHAPES), rng.choice(TABLES)]
    state = [numbers(data, (RUNS, *shape), rng.choice(types)) for shape in shapes]
    per_run = True, rng.random() < 0.5
    params = [numbers(data, (RUNS,) * flag + rng.choice(SHAPES + TABLES), rng.choice(types)) for flag in per_run]

    def written(params, state, words):
        key = keys.key_at(words[:2], words[2], 0, 0)
        writer = Writer(seed, types, [*params, *state], key)
        for _ in range(writer.rng.randint(4, 12)):
            writer.grow()
        table = writer.write(writer.changed(state[3], [state[3]]))
        table = jnp.where(writer.shaped((), "bool"), table, writer.pick([table, state[3], writer.write(table)]))
        if table.dtype == "float32" and writer.rng.random() < 0.5:
            # Zeros stay zeros, so only the other entries need a pass.
            table = writer.write(state[3], exact=True) * jnp.sign(writer.shaped((), "float32"))
        results = [each for each in writer.values[len(params) + len(state) :] if each.size <= 300]
        return [*map(writer.like, state[:3]), writer.pick([table] * 7 + [tamed(table)])], results

    def step(params, carry):
        state, words, _ = carry
        state, results = written(params, state, words)
        return state, words + 1, results

    words = data.integers(2**32, size=(RUNS, 3), dtype=np.uint32)
    axes = [0 if flag else None for flag in per_run]
    results = jax.eval_shape(jax.vmap(written, (axes, 0, 0)), params, state, words)[1]
    return step, params, per_run, (state, words, [np.zeros(each.shape, each.dtype) for each in results])


def agrees(seed, repeat, types):
    """True, or False if the step cannot run as lanes. Raises if it runs and gives something else."""
    step, params, per_run, carry = problem(seed, types)

    def run(way):
        return jax.jit(lambda params, carry, count: way(Repetition(step, params, per_run, carry, count)))(
            params, carry, STEPS
        )

    try:
        with mock.patch("jaxrl.kernels.sparsity.MIN_ENTRIES", 50):
            actual = run(repeat)
    except Unsupported:
        return False
    jax.tree.map(np.testing.assert_array_equal, actual, run(xla.repeat))
    return True


if __name__ == "__main__":
    import conftest

    first, count, *emulated = sys.argv[1:]
    way = conftest.on_cpu, ALL_TYPES
    if emulated:
        import emulator
        import pytest

        from jaxrl.kernels import gpu

        emulator.install(pytest.MonkeyPatch())
        way = functools.partial(gpu.repeat_whole, conftest.CARD), WIDE_TYPES
    outcomes = collections.Counter()
    for seed in range(int(first), int(first) + int(count)):
        resources.make_room_for_programs()
        try:
            outcomes["agree" if agrees(seed, *way) else "fall back"] += 1
        except Exception as error:
            outcomes["disagree"] += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["disagree"]))
