"""Exact utilities of large chains, by SciPy's sparse LU. JAX has no sparse direct solver that takes batches."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import bicgstab, splu

Endless = Callable[[Any, Any], Any]
_STATES_AT_ONCE = 4096
_LEAST_LEAK, _MOST_ITERATIONS = 1e-3, 300


def utilities_on_host(chain: Any, endless_value: Endless) -> Array:
    # A callback may run on a thread where 64-bit mode is off, which would round float64. So it crosses in parts.
    return lax.platform_dependent(
        chain.successors.astype(np.int32),
        jnp.column_stack([chain.weights, chain.leak, chain.reward]),
        cpu=functools.partial(_crossing_as_bytes, _buffer_callback, endless_value),
        tpu=functools.partial(_crossing_as_float32, endless_value),
        default=functools.partial(_crossing_as_bytes, _pure_callback, endless_value),
    )


def _pure_callback(function: Callable[..., np.ndarray], result: Any, *arguments: Array) -> Array:
    return jax.pure_callback(function, result, *arguments, vmap_method="broadcast_all")


def _buffer_callback(function: Callable[..., np.ndarray], result: Any, *arguments: Array) -> Array:
    """`pure_callback` copies its arguments on XLA's own threads. On a CPU they may all be waiting for that callback."""

    def in_place(context: Any, answer: Any, *buffers: Any) -> None:
        np.asarray(answer)[...] = function(*buffers)

    return buffer_callback(in_place, result, vmap_method="broadcast_all")(*arguments)


def _crossing_as_bytes(call: Callable[..., Array], endless_value: Endless, successors: Array, floats: Array) -> Array:
    dtype = np.dtype(floats.dtype)

    def solve(successors: Any, floats: Any) -> np.ndarray:
        values = _solve_batch(endless_value, np.asarray(successors), np.asarray(floats).view(dtype)[..., 0])
        return values.astype(dtype)[..., None].view(np.uint8)

    result = jax.ShapeDtypeStruct((len(floats), dtype.itemsize), np.uint8)
    return lax.bitcast_convert_type(call(solve, result, successors, lax.bitcast_convert_type(floats, np.uint8)), dtype)


def _crossing_as_float32(endless_value: Endless, successors: Array, floats: Array) -> Array:
    """A TPU holds a float64 as the sum of two float32, and has no bytes of it to give."""

    def split(values: Any) -> Any:
        xp = values.__array_namespace__()
        upper = values.astype(np.float32)
        finite = xp.where(xp.isfinite(upper), values, 0)
        return xp.stack([upper, (finite - finite.astype(np.float32)).astype(np.float32)], axis=-1)

    def solve(successors: Any, parts: Any) -> np.ndarray:
        return split(_solve_batch(endless_value, np.asarray(successors), np.asarray(parts).sum(axis=-1, dtype=float)))

    result = jax.ShapeDtypeStruct((len(floats), 2), np.float32)
    return _pure_callback(solve, result, successors, split(floats)).astype(floats.dtype).sum(axis=-1)


def _solve_batch(endless_value: Endless, successors: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Several small chains make one block-diagonal system, which saves SciPy's overhead."""
    *batch, count, outcomes = successors.shape
    successors, floats = successors.reshape(-1, count, outcomes), floats.reshape(-1, count, outcomes + 2)
    # Runs often end on the same policy.
    firsts: dict[bytes, int] = {}
    alike = [
        firsts.setdefault(to.tobytes() + rows.tobytes(), at)
        for at, (to, rows) in enumerate(zip(successors, floats, strict=True))
    ]
    distinct, numbers = np.unique(alike, return_inverse=True)

    def solve(some: np.ndarray) -> np.ndarray:
        joined = successors[some] + count * np.arange(len(some))[:, None, None]
        rows = floats[some].reshape(-1, outcomes + 2).astype(float)
        return _solve(endless_value, joined.reshape(-1, outcomes), rows[:, :-2], rows[:, -2], rows[:, -1])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = pool.map(solve, np.array_split(distinct, -(-len(distinct) // max(1, _STATES_AT_ONCE // count))))
    return np.concatenate(list(parts)).reshape(-1, count)[numbers].reshape(*batch, count)


def _factorised(matrix: Any) -> Any:
    """The matrix is diagonally dominant, so it needs no pivoting. Its columns are too short for supernodes to pay."""
    options = {"SymmetricMode": True}
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, relax=1, panel_size=1, options=options)


def _solve(
    endless_value: Endless, successors: np.ndarray, weights: np.ndarray, leak: np.ndarray, reward: np.ndarray
) -> np.ndarray:
    count = len(reward)
    if not (np.isfinite(weights).all() and np.isfinite(reward).all()):
        return np.full(count, np.nan)
    sources = np.broadcast_to(np.arange(count)[:, None], successors.shape)
    moves = (weights > 0) & (successors != sources)
    sources, targets, weights = sources[moves], successors[moves], weights[moves]
    graph = sparse.csr_array((weights, (sources, targets)), (count, count))

    if leak.min() > _LEAST_LEAK:
        # With a leak everywhere no loop is closed, and a small residual proves a small error.
        matrix = sparse.diags_array(leak + graph.sum(axis=1)) - graph
        if count > _STATES_AT_ONCE:
            # LU can fill in badly on a large graph.
            values, _ = bicgstab(matrix, reward, rtol=1e-15, maxiter=_MOST_ITERATIONS)
            if np.abs(matrix @ values - reward).max() <= 1e-13 * np.abs(values).max():
                return values
        return _factorised(matrix).solve(reward)

    # One state of each closed loop becomes an end. Its own row then gives the reward of one round of the loop.
    _, component = csgraph.connected_components(graph, connection="strong")
    is_closed = np.ones(component.max() + 1, bool)
    is_closed[component[leak > 0]] = is_closed[component[sources[component[sources] != component[targets]]]] = False
    anchors = np.unique(component, return_index=True)[1][is_closed]
    kept = ~np.isin(targets, anchors)
    # The last bit added keeps the matrix regular when the only way out is rarer than float64 can tell.
    # One more solve then takes its effect out again.
    diagonal = (leak + graph.sum(axis=1)) * (1 + 2**-50)
    matrix = sparse.diags_array(np.where(diagonal > 0, diagonal, 1)) - sparse.csr_array(
        (weights[kept], (sources[kept], targets[kept])), (count, count)
    )
    factors = _factorised(matrix)
    values, magnitudes = factors.solve(np.column_stack([reward, np.abs(reward)])).T
    values += factors.solve(diagonal * 2**-50 * values)

    forever = endless_value(values[anchors], magnitudes[anchors])
    for verdict in np.unique(forever[forever != 0]):
        loops = anchors[np.isnan(forever) if np.isnan(verdict) else forever == verdict]
        with np.errstate(invalid="ignore"):
            values[np.isfinite(csgraph.dijkstra(graph.T, indices=loops, unweighted=True, min_only=True))] += verdict
    return values
