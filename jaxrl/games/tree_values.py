"""Exact values of policies on a game's tree. A policy has probabilities, [position, action], for each level."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.games.tree import GameTree, Level

Policy = Sequence[Array]


def action_values(level: Level, next_values: Array) -> Array:
    """To player 0, [position, action], from the values of the next level's positions."""
    return jnp.asarray(level.payoffs) + jnp.pad(next_values, (0, 1))[level.children]


def _backward_pass(tree: GameTree, value_of: Callable[[int, Array], Array]) -> list[Array]:
    """Each level's values to player 0, where `value_of(depth, action values)` gives those of one level."""
    values = [jnp.zeros(0)]
    for depth in reversed(range(len(tree.levels))):
        values.insert(0, value_of(depth, action_values(tree.levels[depth], values[0])))
    return values


def position_values(tree: GameTree, policy: Policy) -> list[Array]:
    """To player 0, [position], for each level and for an empty one after the last."""
    return _backward_pass(tree, lambda depth, q: jnp.sum(policy[depth] * q, axis=1))


def reach(tree: GameTree, policy: Policy, player: int) -> list[Array]:
    """For each level, the probability that chance and this player's own moves lead to each position."""
    reached = [jnp.asarray(tree.start)]
    for level, probabilities, following in zip(tree.levels, policy, tree.levels[1:], strict=False):
        flows = reached[-1][:, None] * jnp.where(level.players[:, None] == player, probabilities, 1)
        parents = np.flatnonzero(level.children < len(following.players))
        arriving = flows.ravel()[parents]
        if not tree.hides_information:
            arriving = jax.ops.segment_sum(arriving, level.children.ravel()[parents], len(following.players))
        reached.append(arriving)
    return reached


def _start_value(tree: GameTree, values: list[Array]) -> Array:
    return jnp.sum(jnp.asarray(tree.start) * values[0])


def mean_result(tree: GameTree, policy: Policy, opponent: Policy) -> Array:
    """What `policy` expects to win from `opponent`, as a mean over the two seats."""

    def to_player_0(first: Policy, second: Policy) -> Array:
        levels = zip(tree.levels, first, second, strict=True)
        joint = [jnp.where(level.players[:, None] == 0, one, other) for level, one, other in levels]
        return _start_value(tree, position_values(tree, joint))

    return (to_player_0(policy, opponent) - to_player_0(opponent, policy)) / 2


def best_response_value(tree: GameTree, policy: Policy, player: int) -> Array:
    """The most that `player` can expect, when the other follows `policy`."""
    reached = reach(tree, policy, 1 - player)
    sign = 1 - 2 * player

    def value_of(depth: int, q: Array) -> Array:
        level = tree.levels[depth]
        scores: Any = sign * q
        if tree.hides_information:
            # One action must serve all the positions of an information set, each as likely as the others make it.
            sets = level.information_sets
            scores = jax.ops.segment_sum(reached[depth][:, None] * scores, sets, sets.max() + 1)[sets]
        best = jnp.argmax(jnp.where(level.legal, scores, -jnp.inf), axis=1)
        response = jax.nn.one_hot(best, q.shape[1], dtype=q.dtype)
        return jnp.sum(jnp.where(level.players[:, None] == player, response, policy[depth]) * q, axis=1)

    return sign * _start_value(tree, _backward_pass(tree, value_of))


def exploitability(tree: GameTree, policy: Policy) -> Array:
    """What a best response wins from `policy`, as a mean over the two seats. It is 0 only at an equilibrium."""
    return (best_response_value(tree, policy, 0) + best_response_value(tree, policy, 1)) / 2
