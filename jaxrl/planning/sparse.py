"""Exact utilities of large chains, by SciPy's sparse LU. JAX has no sparse direct solver that takes batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

Endless = Callable[[Any, Any], Any]
_STATES_AT_ONCE = 4096


def utilities_on_host(chain: Any, endless_value: Endless) -> Array:
    # A callback may run on a thread where 64-bit mode is off, which would round float64. Bytes cross unharmed.
    floats = [lax.bitcast_convert_type(each, np.uint8) for each in (chain.weights, chain.leak, chain.reward)]
    result = jax.ShapeDtypeStruct(floats[-1].shape, np.uint8)
    solve = functools.partial(_solve_batch, endless_value, np.dtype(chain.reward.dtype))
    answer = jax.pure_callback(solve, result, chain.successors.astype(np.int32), *floats, vmap_method="broadcast_all")
    return lax.bitcast_convert_type(answer, chain.reward.dtype)


def _solve_batch(endless_value: Endless, dtype: np.dtype[Any], successors: Any, *floats: Any) -> np.ndarray:
    *batch, count, outcomes = successors.shape
    weights, leak, reward = (
        np.ascontiguousarray(each).view(dtype).reshape(-1, count, each.shape[-2] if place == 0 else 1)
        for place, each in enumerate(floats)
    )
    successors = np.asarray(successors).reshape(-1, count, outcomes)
    together, parts = max(1, _STATES_AT_ONCE // count), []
    for first in range(0, len(successors), together):
        some = slice(first, first + together)
        joined = successors[some] + count * np.arange(len(successors[some]))[:, None, None]
        arrays = weights[some].reshape(-1, outcomes), leak[some].ravel(), reward[some].ravel()
        parts.append(_solve(endless_value, joined.reshape(-1, outcomes), *(each.astype(float) for each in arrays)))
    return np.concatenate(parts).astype(dtype).view(np.uint8).reshape(*batch, count, dtype.itemsize)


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

    # One state of each closed loop becomes an end. Its own row then gives the reward of one round of the loop.
    _, component = csgraph.connected_components(graph, connection="strong")
    is_closed = np.ones(component.max() + 1, bool)
    is_closed[component[leak > 0]] = is_closed[component[sources[component[sources] != component[targets]]]] = False
    anchors = np.unique(component, return_index=True)[1][is_closed]
    kept = ~np.isin(targets, anchors)
    # The last bit added keeps the matrix regular when the only way out is rarer than float64 can tell.
    diagonal = (leak + graph.sum(axis=1)) * (1 + 2**-50)
    matrix = sparse.diags_array(np.where(diagonal > 0, diagonal, 1)) - sparse.csr_array(
        (weights[kept], (sources[kept], targets[kept])), (count, count)
    )
    factors = splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    values, magnitudes = factors.solve(np.column_stack([reward, np.abs(reward)])).T

    forever = endless_value(values[anchors], magnitudes[anchors])
    for verdict in np.unique(forever[forever != 0]):
        loops = anchors[np.isnan(forever) if np.isnan(verdict) else forever == verdict]
        with np.errstate(invalid="ignore"):
            values[np.isfinite(csgraph.dijkstra(graph.T, indices=loops, unweighted=True, min_only=True))] += verdict
    return values
