"""How good a learned policy is in a small game, with no games played."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.games import tree_values
from jaxrl.games.contest import Versus
from jaxrl.games.players import Learned, Player
from jaxrl.interface.agent import Agent
from jaxrl.interface.game import Position


def return_and_exploitability(agent: Agent[Any], learned: Any, versus: Versus) -> tuple[Array, Array]:
    """They are NaN if the policy may make an illegal move anywhere."""
    tree = versus.tree
    assert tree is not None

    def policy_of(player: Player) -> list[Array]:
        # No game of a tree reaches the time limit.
        weights = jax.vmap(lambda state: player.weights(versus.game, Position.of(versus.game, state)))(tree.states)
        is_legal = jnp.all((weights == 0) | (tree.whole.legal & (weights > 0)))
        return tree.by_level(jnp.where(is_legal, weights / weights.sum(axis=1, keepdims=True), jnp.nan))

    policy = policy_of(Learned(agent, learned))
    mean_result = tree_values.mean_result(tree, policy, policy_of(versus.opponent))
    # Only rounding can take it below 0.
    return mean_result, jnp.maximum(tree_values.exploitability(tree, policy), 0)
