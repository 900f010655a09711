"""Many pytrees as few batches: trees that differ only in traced values share one compiled program."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.resources import make_room_for_programs
from jaxrl.core.structs import struct, with_leaves

_ENTRIES_ON_A_CPU, _ENTRIES_ELSEWHERE = 2**21, 2**26


@struct
class Batch:
    """Like trees in one. A leaf has a leading batch axis where its flag in `stacked` is set, and is else shared."""

    tree: Any
    stacked: tuple[bool, ...] = fields.static()

    @classmethod
    def of(cls, trees: Sequence[Any]) -> "Batch":
        """Scalars are always stacked, so that one program serves whichever of them vary."""
        columns = list(zip(*map(jax.tree.leaves, trees), strict=True))
        stacked = tuple(np.ndim(first) == 0 or not all(_same(first, leaf) for leaf in rest) for first, *rest in columns)
        leaves = [np.asarray(column if flag else column[0]) for column, flag in zip(columns, stacked, strict=True)]
        return cls(with_leaves(trees[0], leaves), stacked)

    @classmethod
    def whole(cls, tree: Any) -> "Batch":
        """From a tree whose leaves all have the batch axis."""
        return cls(tree, (True,) * len(jax.tree.leaves(tree)))

    @classmethod
    def shared(cls, tree: Any) -> "Batch":
        """From a tree that is the same for all."""
        return cls(tree, (False,) * len(jax.tree.leaves(tree)))

    @classmethod
    def arranged(cls, arrange: Callable[..., Any], *batches: "Batch") -> "Batch":
        """`arrange` of the batches' trees. It may only pick and nest their parts."""
        flags = arrange(*(with_leaves(batch.tree, batch.stacked) for batch in batches))
        return cls(arrange(*(batch.tree for batch in batches)), tuple(jax.tree.leaves(flags)))

    def take(self, rows: Any) -> "Batch":
        leaves = jax.tree.leaves(self.tree)
        taken = (leaf[rows] if flag else leaf for leaf, flag in zip(leaves, self.stacked, strict=True))
        return Batch(with_leaves(self.tree, taken), self.stacked)

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """`vmap` of `function(tree, *others)`, where `others` have the batch axis throughout."""
        leaves = jax.tree.leaves(self.tree)
        axes = [0 if flag else None for flag in self.stacked]
        mapped = jax.vmap(
            lambda leaves, *rest: function(with_leaves(self.tree, leaves), *rest), (axes, *[0] * len(others))
        )
        return mapped(leaves, *others)


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)


def distinct(trees: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The different objects, and each one's place among them."""
    by_identity = {id(tree): tree for tree in trees}
    places = {identity: place for place, identity in enumerate(by_identity)}
    return list(by_identity.values()), np.array([places[id(tree)] for tree in trees])


def group(trees: Sequence[Any]) -> list[list[int]]:
    """The positions of trees with equal static values and shapes."""
    groups: dict[Hashable, list[int]] = {}
    for position, tree in enumerate(trees):
        leaves, structure = jax.tree.flatten(tree)
        groups.setdefault((structure, *map(_kind, leaves)), []).append(position)
    return list(groups.values())


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, int | float):
        return type(leaf)
    if not hasattr(leaf, "dtype"):
        raise InputError(f"{leaf!r} is not a number or an array, so its field must be declared with jaxrl.static().")
    return leaf.shape, leaf.dtype


@functools.partial(jax.jit, static_argnums=(0, 2))
def _mapped(function: Callable[[Any], Any], batch: Batch, count: int) -> Any:
    if count == 1:
        # Loops and gathers are cheaper without a batch axis.
        return jax.tree.map(lambda leaf: leaf[None], function(batch.take(0).tree))
    return batch.map(lambda tree, _: function(tree), np.arange(count))


def _float64_device() -> Any:
    """The host in place of a TPU, which only emulates float64 and refuses some operations on it. Otherwise None."""
    if jax.default_backend() == "tpu":
        with contextlib.suppress(RuntimeError):  # JAX was told to start no CPU.
            return jax.local_devices(backend="cpu")[0]
    return None


@contextlib.contextmanager
def in_float64(tree: Any) -> Iterator[Any]:
    """Turns 64-bit mode on, on a device that has it, and gives `tree` with new views of its NumPy arrays.

    JAX remembers the precision that it gave an array object, whichever mode is on when it next meets it.
    """
    host = _float64_device()
    with jax.enable_x64(True), jax.default_device(host) if host else contextlib.nullcontext():
        tree = jax.device_get(tree) if host else tree
        yield jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def float64_is_on_a_cpu() -> bool:
    return jax.default_backend() == "cpu" or _float64_device() is not None


def map_exactly(function: Callable[[Any], Any], batch: Batch, count: int, entries_each: int) -> Any:
    """`function` of each of the `count` trees in float64, as stacked NumPy arrays, in pieces of bounded memory."""
    make_room_for_programs()
    most_entries = _ENTRIES_ON_A_CPU if float64_is_on_a_cpu() else _ENTRIES_ELSEWHERE
    pieces = math.ceil(count / max(1, most_entries // entries_each))
    with in_float64(batch) as batch:
        if pieces == 1:
            return jax.device_get(_mapped(function, batch, count))
        rows = np.minimum(np.arange(pieces * math.ceil(count / pieces)), count - 1).reshape(pieces, -1)
        batch = jax.device_get(batch)
        results = [jax.device_get(_mapped(function, batch.take(some), len(some))) for some in rows]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(function: Callable[[Any], Any], batch: Batch, rows: jax.Array, count: jax.Array) -> Any:
    """`function` of the trees at the first `count` rows, with zeros for the other rows."""
    shapes = jax.eval_shape(function, batch.take(0).tree)

    def fill(place: jax.Array, results: Any) -> Any:
        result = function(batch.take(rows[place]).tree)
        return jax.tree.map(lambda array, value: array.at[place].set(value), results, result)

    blank = jax.tree.map(lambda leaf: jax.numpy.zeros((len(rows), *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, count, fill, blank)


def map_exactly_in_turn(function: Callable[[Any], Any], batch: Batch, count: int) -> Any:
    """As `map_exactly`, but one tree at a time, and once for equal trees.

    On a CPU that suits long loops over large arrays: each tree stays in the cache, and none waits for another.
    """
    batch = jax.device_get(batch)
    varying = [leaf for leaf, flag in zip(jax.tree.leaves(batch.tree), batch.stacked, strict=True) if flag]
    firsts: dict[bytes, int] = {}
    alike = [firsts.setdefault(b"".join(leaf[row].tobytes() for leaf in varying), row) for row in range(count)]
    distinct, places = np.unique(alike, return_inverse=True)
    with in_float64(batch) as batch:
        results = jax.device_get(_in_turn(function, batch, np.resize(distinct, count), np.int32(len(distinct))))
    return jax.tree.map(lambda array: array[places], results)
