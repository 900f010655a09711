"""Holding a compiled loop to plain XLA, on a few steps of a few runs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import chunks
from jaxrl.engine.loop import Carry

Advance = Callable[[Batch, Carry, Any], Carry]
# The setups of the runs with these seeds, [run].
Example = Callable[[np.ndarray], Batch]

RUNS = 32
# How far a result may be from XLA's, as a share of how far XLA moved it.
EXACT = 0.01
WITH_BFLOAT16 = 0.5
_STEPS_COMPARED = 16
# At first a table may be all zeros, or a buffer empty. So the comparison is made again after this many steps.
_STEPS_BETWEEN = 2048
# A different rounding can break a tie differently, after which that run goes its own way.
_MAX_ASTRAY = RUNS // 4
_ROUNDING = 1e-5


@jax.jit
def _take(carry: Carry, runs: Array) -> Carry:
    return jax.tree.map(lambda leaf: leaf[runs], carry)


def disagreement(advance: Advance, plain: Advance, example: Example, width: int, tolerance: float) -> str | None:
    """How `advance`, which takes `width` runs, differs from `plain`, or None if it does not.

    The same runs are compared whatever the width, so that the verdict does not depend on the size of a study.
    """
    setups = example(np.arange(RUNS))
    steps_per_update = setups.tree.agent.collection.steps_per_update

    def in_chunks(carry: Carry, updates: int) -> Carry:
        parts = []
        for first in range(0, RUNS, width):
            runs = (first + np.arange(width)) % RUNS
            chunk = advance(setups.take(runs), _take(carry, runs), np.int32(updates))
            # A wide chunk repeats the runs. Its last copies are the ones that a wrong address would spoil.
            first_copies = np.arange(min(width, RUNS))
            last_copies = first_copies + (width - 1 - first_copies) // RUNS * RUNS
            parts.append(jax.device_get(_take(chunk, last_copies)))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:RUNS], *parts)

    updates = max(1, _STEPS_COMPARED // steps_per_update)
    before = jax.device_get(chunks.start(setups))
    for stretch in 0, _STEPS_BETWEEN // steps_per_update:
        before = in_chunks(before, stretch) if stretch else before
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(plain(setups, before, np.int32(updates)))
        if found := _differences(before, expected, in_chunks(before, updates), tolerance):
            return found
    return None


def _differences(before: Carry, expected: Carry, actual: Carry, tolerance: float) -> str | None:
    if tolerance > EXACT:
        # An optimiser's moments hold the last few gradients, which rounding can change entirely.
        before, expected, actual = map(without_training_parts, (before, expected, actual))
    names = [jax.tree_util.keystr(path).lstrip(".") for path, _ in jax.tree.leaves_with_path(before)]
    by_leaf = zip(*map(jax.tree.leaves, (before, expected, actual)), strict=True)
    differs = np.array([_differs(tolerance, *(leaf.reshape(RUNS, -1) for leaf in leaves)) for leaves in by_leaf])
    # What rounding has dropped from a sum is no result.
    differs[[name.endswith(".compensation") for name in names]] = False
    astray = differs.any(axis=0).sum()
    if astray <= _MAX_ASTRAY:
        return None
    return f"{astray} of {RUNS} runs differ, most often in {names[differs.sum(axis=1).argmax()]}"


def _differs(tolerance: float, before: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """A flag for each run, from arrays of [run, entry]."""
    if expected.dtype.kind != "f":
        return np.any(actual != expected, axis=1)

    def norms(array: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.where(np.isfinite(array), array, 0).astype(float), axis=1)

    with np.errstate(invalid="ignore", over="ignore"):
        change = norms(expected - before)
        error = norms(actual - expected)
    allowed = tolerance * np.maximum(change, np.median(change)) + _ROUNDING * norms(expected)
    return (error > allowed) | np.any(np.isfinite(actual) != np.isfinite(expected), axis=1)
