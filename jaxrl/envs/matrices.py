"""Reading pymdptoolbox's (P, R) layout.

P is [action, state, next state]. R is [state], [state, action] or [action, state, next state]. Each may be sparse.
"""

from typing import Any

import numpy as np

from jaxrl.core.errors import InputError


def columns_of(transitions: Any, rewards: Any) -> tuple[list[np.ndarray], tuple[int, int]]:
    """The columns state, action, next state, probability and reward; and the numbers of states and actions."""
    from scipy import sparse

    matrices = [sparse.coo_array(matrix) for matrix in transitions]
    states = matrices[0].shape[0] if matrices else 0
    actions = len(matrices)
    if not matrices or any(matrix.shape != (states, states) for matrix in matrices):
        shapes = sorted({matrix.shape for matrix in matrices})
        raise InputError(f"P must hold one square [state, next state] matrix for each action, not shapes {shapes}.")
    state = np.concatenate([matrix.row for matrix in matrices])
    next_state = np.concatenate([matrix.col for matrix in matrices])
    probability = np.concatenate([matrix.data for matrix in matrices])
    action = np.repeat(np.arange(actions), [matrix.nnz for matrix in matrices])

    rewards = rewards.toarray() if hasattr(rewards, "toarray") else rewards
    shape = (len(rewards), *np.shape(rewards[0]))
    if shape == (actions, states, states):
        rewards_by_action = [
            sparse.csr_array(reward_matrix)[matrix.row, matrix.col]
            for reward_matrix, matrix in zip(rewards, matrices, strict=True)
            if matrix.nnz
        ]
        reward = np.concatenate(rewards_by_action)
    elif shape == (states, actions):
        reward = np.asarray(rewards, float)[state, action]
    elif shape == (states,):
        reward = np.asarray(rewards, float)[state]
    else:
        raise InputError(
            f"R must have shape {(states,)}, {(states, actions)} or {(actions, states, states)}, not {shape}."
        )
    allowed = np.flatnonzero(_is_allowed(state, action, probability, reward, actions))
    order = allowed[np.argsort(state[allowed], kind="stable")]
    return [column[order] for column in (state, action, next_state, probability, reward)], (states, actions)


def _is_allowed(
    state: np.ndarray, action: np.ndarray, probability: np.ndarray, reward: np.ndarray, actions: int
) -> np.ndarray:
    """Whether to keep each transition. An action that can pay −∞ is forbidden."""
    state_actions = state.astype(np.int64) * actions + action
    possible = probability != 0
    forbidden = state_actions[possible & (reward == -np.inf)]
    allowed = possible & ~np.isin(state_actions, forbidden)
    if (states_without_actions := np.setdiff1d(state[possible], state[allowed])).size:
        raise InputError(
            f"Every action of state {states_without_actions[0]} pays −∞. For a terminal state, give P rows of zeros."
        )
    return allowed
