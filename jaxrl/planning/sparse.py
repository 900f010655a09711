"""Exact utilities of large chains, by SciPy's sparse LU. JAX has no sparse direct solver that takes batches.

A chain is U = reward + W U. Each state has `successors` and their `weights`, which are probability times discount, and
a `leak`, which is 1 − Σ weights. A closed loop is a set of states that is never left and has no leak.
"""

import functools
import math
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
from scipy.sparse.linalg import SuperLU, bicgstab, splu

# The utility inside a closed loop, from the expected Σ r and Σ |r| of one round of it.
LoopUtility = Callable[[Any, Any], Any]

# Smaller chains are joined into systems of about this size. For a larger one an iterative solver is tried first.
_STATES_AT_ONCE = 4096
_MAX_ITERATIONS = 300
# If every state leaks more than this, the system is well conditioned.
_MIN_LEAK = 1e-3
# A relative change of a few units in the last place of a float64.
_REGULARISATION = 2**-50


def utilities_on_host(
    successors: Array, weights: Array, leak: Array, reward: Array, loop_utility: LoopUtility
) -> Array:
    """U, [state]. `successors` and `weights` are [state, outcome], and `leak` and `reward` are [state]."""
    # A callback may run on a thread where 64-bit mode is off, which would round float64. So the floats travel to the
    # host and back in narrower types, packed as one array, `floats`, with the columns [weights | leak | reward].
    return lax.platform_dependent(
        successors.astype(np.int32),
        jnp.column_stack([weights, leak, reward]),
        cpu=functools.partial(_solve_via_bytes, _buffer_callback, loop_utility),
        tpu=functools.partial(_solve_via_float32_pairs, loop_utility),
        default=functools.partial(_solve_via_bytes, _pure_callback, loop_utility),
    )


def _pure_callback(function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *arguments: Array) -> Array:
    return jax.pure_callback(function, result, *arguments, vmap_method="broadcast_all")


def _buffer_callback(function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *arguments: Array) -> Array:
    """`pure_callback` can deadlock on a CPU: it copies its arguments on XLA's threads, which may all be awaiting it."""

    def in_place(context: Any, output: Any, *buffers: Any) -> None:
        np.asarray(output)[...] = function(*buffers)

    return buffer_callback(in_place, result, vmap_method="broadcast_all")(*arguments)


def _solve_via_bytes(
    callback: Callable[..., Array], loop_utility: LoopUtility, successors: Array, floats: Array
) -> Array:
    """Sends each float to the host as its bytes."""
    dtype = np.dtype(floats.dtype)

    def solve(successors: Any, float_bytes: Any) -> np.ndarray:
        host_floats = np.asarray(float_bytes).view(dtype)[..., 0]
        values = _solve_batch(loop_utility, np.asarray(successors), host_floats)
        return values.astype(dtype)[..., None].view(np.uint8)

    result = jax.ShapeDtypeStruct((len(floats), dtype.itemsize), np.uint8)
    value_bytes = callback(solve, result, successors, lax.bitcast_convert_type(floats, np.uint8))
    return lax.bitcast_convert_type(value_bytes, dtype)


def _solve_via_float32_pairs(loop_utility: LoopUtility, successors: Array, floats: Array) -> Array:
    """Sends each float as two float32 that sum to it. A TPU holds a float64 that way, and cannot give its bytes."""

    def to_pairs(values: Any) -> Any:
        """For JAX or NumPy arrays."""
        xp = values.__array_namespace__()
        high = values.astype(np.float32)
        finite = xp.where(xp.isfinite(high), values, 0)
        low = (finite - finite.astype(np.float32)).astype(np.float32)
        return xp.stack([high, low], axis=-1)

    def solve(successors: Any, pairs: Any) -> np.ndarray:
        host_floats = np.asarray(pairs).sum(axis=-1, dtype=float)
        return to_pairs(_solve_batch(loop_utility, np.asarray(successors), host_floats))

    result = jax.ShapeDtypeStruct((len(floats), 2), np.float32)
    value_pairs = _pure_callback(solve, result, successors, to_pairs(floats))
    return value_pairs.astype(floats.dtype).sum(axis=-1)


def _solve_batch(loop_utility: LoopUtility, successors: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """U, [..., state], for a batch of chains: `successors` is [..., state, outcome]."""
    *batch_shape, states, outcomes = successors.shape
    successors = successors.reshape(-1, states, outcomes)
    floats = floats.reshape(-1, states, outcomes + 2)

    # Runs often end on the same policy, so equal chains are solved once.
    first_by_content: dict[bytes, int] = {}
    first_equal_chain = []
    for chain in range(len(successors)):
        content = successors[chain].tobytes() + floats[chain].tobytes()
        first_equal_chain.append(first_by_content.setdefault(content, chain))
    distinct_chains, position_among_distinct = np.unique(first_equal_chain, return_inverse=True)

    def solve_together(chains: np.ndarray) -> np.ndarray:
        """Several small chains make one block-diagonal system, which saves SciPy's overhead."""
        offsets = states * np.arange(len(chains))[:, None, None]
        all_successors = (successors[chains] + offsets).reshape(-1, outcomes)
        rows = floats[chains].reshape(-1, outcomes + 2).astype(float)
        return _solve(loop_utility, all_successors, weights=rows[:, :-2], leak=rows[:, -2], reward=rows[:, -1])

    chains_at_once = max(1, _STATES_AT_ONCE // states)
    groups = np.array_split(distinct_chains, math.ceil(len(distinct_chains) / chains_at_once))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        solutions = pool.map(solve_together, groups)
    distinct_values = np.concatenate(list(solutions)).reshape(-1, states)
    return distinct_values[position_among_distinct].reshape(*batch_shape, states)


def _lu_factors(matrix: Any) -> SuperLU:
    """The matrix is diagonally dominant, so it needs no pivoting. Its columns are too short for supernodes to pay."""
    options = {"SymmetricMode": True}
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, relax=1, panel_size=1, options=options)


def _solve(
    loop_utility: LoopUtility, successors: np.ndarray, weights: np.ndarray, leak: np.ndarray, reward: np.ndarray
) -> np.ndarray:
    """U, [state], for one chain."""
    states = len(reward)
    if not (np.isfinite(weights).all() and np.isfinite(reward).all()):
        return np.full(states, np.nan)
    sources = np.broadcast_to(np.arange(states)[:, None], successors.shape)
    # Self-loops are left out. The diagonal of I − W is then the sum of all that leaves a state, with no subtraction.
    is_edge = (weights > 0) & (successors != sources)
    sources = sources[is_edge]
    targets = successors[is_edge]
    weights = weights[is_edge]
    graph = sparse.csr_array((weights, (sources, targets)), (states, states))
    outflow = leak + graph.sum(axis=1)
    if leak.min() > _MIN_LEAK:
        return _solve_well_conditioned(sparse.diags_array(outflow) - graph, reward)

    # Each closed loop is cut open at one state, its anchor: a path ends when it enters an anchor. The anchor's own row
    # then gives the reward of one round of the loop.
    anchors = _closed_loop_anchors(graph, sources, targets, leak)
    is_uncut = ~np.isin(targets, anchors)
    cut_graph = sparse.csr_array((weights[is_uncut], (sources[is_uncut], targets[is_uncut])), (states, states))
    # A slightly larger diagonal keeps the matrix non-singular when the only way out is rarer than float64 can tell.
    # One more solve then takes its effect out again.
    diagonal = outflow * (1 + _REGULARISATION)
    factors = _lu_factors(sparse.diags_array(np.where(diagonal > 0, diagonal, 1)) - cut_graph)
    values, magnitudes = factors.solve(np.column_stack([reward, np.abs(reward)])).T
    values += factors.solve(diagonal * _REGULARISATION * values)

    # A loop's utility is 0, ∞, −∞ or NaN. It is added to every state that can reach the loop.
    loop_utilities = loop_utility(values[anchors], magnitudes[anchors])
    for utility in np.unique(loop_utilities[loop_utilities != 0]):
        has_utility = np.isnan(loop_utilities) if np.isnan(utility) else loop_utilities == utility
        with np.errstate(invalid="ignore"):
            distances = csgraph.dijkstra(graph.T, indices=anchors[has_utility], unweighted=True, min_only=True)
            values[np.isfinite(distances)] += utility
    return values


def _solve_well_conditioned(matrix: Any, reward: np.ndarray) -> np.ndarray:
    """(I − W) U = reward, where every state leaks. So no loop is closed, and a small residual proves a small error."""
    if len(reward) > _STATES_AT_ONCE:
        # LU can fill in badly on a large graph.
        values, _ = bicgstab(matrix, reward, rtol=1e-15, maxiter=_MAX_ITERATIONS)
        if np.abs(matrix @ values - reward).max() <= 1e-13 * np.abs(values).max():
            return values
    return _lu_factors(matrix).solve(reward)


def _closed_loop_anchors(
    graph: sparse.csr_array, sources: np.ndarray, targets: np.ndarray, leak: np.ndarray
) -> np.ndarray:
    """The first state of each strongly connected component that has no leak and no edge to another component."""
    count, component = csgraph.connected_components(graph, connection="strong")
    leaves_component = component[sources] != component[targets]
    is_closed = np.ones(count, bool)
    is_closed[component[leak > 0]] = False
    is_closed[component[sources[leaves_component]]] = False
    _, first_states = np.unique(component, return_index=True)
    return first_states[is_closed]
