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
    dtype = np.dtype(chain.reward.dtype)
    # A callback may run on a thread where 64-bit mode is off, which would round float64. Bytes cross unharmed.
    floats = jnp.column_stack([chain.weights, chain.leak, chain.reward])
    arguments = chain.successors.astype(np.int32), lax.bitcast_convert_type(floats, np.uint8)
    result = jax.ShapeDtypeStruct((len(floats), dtype.itemsize), np.uint8)

    def solve(successors: Any, floats: Any) -> np.ndarray:
        values = _solve_batch(endless_value, np.asarray(successors), np.asarray(floats).view(dtype)[..., 0])
        return values.astype(dtype)[..., None].view(np.uint8)

    def solve_in_place(context: Any, answer: Any, *buffers: Any) -> None:
        np.asarray(answer)[...] = solve(*buffers)

    # `pure_callback` copies its arguments on XLA's own threads. On a CPU they may all be waiting for that callback.
    on_cpu = buffer_callback(solve_in_place, result, vmap_method="broadcast_all")
    elsewhere = functools.partial(jax.pure_callback, solve, result, vmap_method="broadcast_all")
    return lax.bitcast_convert_type(lax.platform_dependent(*arguments, cpu=on_cpu, default=elsewhere), dtype)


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

    if count > _STATES_AT_ONCE and leak.min() > _LEAST_LEAK:
        # LU can fill in badly on a large graph. With a leak everywhere, a small residual proves a small error.
        matrix = sparse.diags_array(leak + graph.sum(axis=1)) - graph
        values, _ = bicgstab(matrix, reward, rtol=1e-15, maxiter=_MOST_ITERATIONS)
        if np.abs(matrix @ values - reward).max() <= 1e-13 * np.abs(values).max():
            return values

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
    factors = splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    values, magnitudes = factors.solve(np.column_stack([reward, np.abs(reward)])).T
    values += factors.solve(diagonal * 2**-50 * values)

    forever = endless_value(values[anchors], magnitudes[anchors])
    for verdict in np.unique(forever[forever != 0]):
        loops = anchors[np.isnan(forever) if np.isnan(verdict) else forever == verdict]
        with np.errstate(invalid="ignore"):
            values[np.isfinite(csgraph.dijkstra(graph.T, indices=loops, unweighted=True, min_only=True))] += verdict
    return values
