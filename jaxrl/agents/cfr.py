"""Counterfactual regret minimisation."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core import fields
from jaxrl.core.distributions import Categorical
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.games import tree_values
from jaxrl.games.contest import game_for
from jaxrl.games.observation_table import ObservationTable
from jaxrl.games.tree import GameTree, tree_of
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline
from jaxrl.interface.environment import Environment
from jaxrl.rules.schedules import saturating_increment


class State(NamedTuple):
    """Each observation is an information set. `regrets` are [information set, action]."""

    average: ObservationTable
    regrets: Array
    iterations: Array


def regret_matching(regrets: Array, legal: Array | np.ndarray) -> Array:
    """Probabilities in proportion to the positive regrets, or even ones if there are none, [..., action]."""
    positive = jnp.maximum(regrets, 0)
    weights = jnp.where(positive.sum(axis=-1, keepdims=True) > 0, positive, legal)
    return weights / weights.sum(axis=-1, keepdims=True)


@struct
class CFR(Agent[State]):
    """Approaches an equilibrium of a small game, hidden information or not (Zinkevich and others, 2007).

        R(I, a) ← R(I, a) + Σ_{h ∈ I} π₋ᵢ(h) (Q(h, a) − V(h)),    σ(a | I) ∝ max(R(I, a), 0)

    π₋ᵢ(h) is the probability that chance and the other player lead to h. Each step of the budget is one iteration over
    the whole tree, for player 0 and then for player 1. The policy is the average of σ. No seed changes the result.
    """

    plus: bool = fields.flag(True, "CFR+: keep regrets at 0 or more, and weight iteration t by t in the average.")
    tree: GameTree | None = fields.data(None, static=True)  # which `prepare` sets

    collection = Offline()
    learns_both_sides = True

    def prepare(self, env: Environment) -> Self:
        tree = tree_of(game_for("cfr", env))
        tree.require_observations_to_show_the_player("cfr")
        return dataclasses.replace(self, tree=tree)

    def init(self, key: Array, env: Environment) -> State:
        assert self.tree is not None
        zeros = jnp.zeros((len(self.tree.index.hashes), env.action_space.size))
        return State(ObservationTable(self.tree.index, zeros), zeros, jnp.zeros((), jnp.int32))

    def update(self, key: Array, state: State, step: Transition) -> State:
        state = state._replace(iterations=saturating_increment(state.iterations))
        # The average is kept as a running mean, since a sum would soon be too large for float32 to add to.
        share = 2 / (1.0 + state.iterations) if self.plus else 1 / state.iterations
        regrets, first_plan = self._traverse(state.regrets, player=0)
        regrets, second_plan = self._traverse(regrets, player=1)
        weights = state.average.weights + share * (first_plan + second_plan - state.average.weights)
        return State(state.average._replace(weights=weights), regrets, state.iterations)

    def _traverse(self, regrets: Array, player: int) -> tuple[Array, Array]:
        """The new regrets, and σ weighted by the player's own chance of reaching each information set."""
        tree = self.tree
        assert tree is not None
        legal = np.zeros(regrets.shape, bool)
        legal[tree.whole.rows] = tree.whole.legal
        strategy = regret_matching(regrets, legal)
        policy = [strategy[level.rows] for level in tree.levels]
        values = tree_values.position_values(tree, policy)
        q = jnp.concatenate(list(map(tree_values.action_values, tree.levels, values[1:])))
        advantages = (1 - 2 * player) * (q - jnp.concatenate(values)[:, None])

        own = np.flatnonzero(tree.whole.players == player)

        def by_information_set(by_position: Array) -> Array:
            return jax.ops.segment_sum(by_position[own], tree.whole.rows[own], len(regrets))

        others_reach = jnp.concatenate(tree_values.reach(tree, policy, 1 - player))
        regrets += jnp.where(legal, by_information_set(others_reach[:, None] * advantages), 0)
        own_reach = by_information_set(jnp.concatenate(tree_values.reach(tree, policy, player)))
        return jnp.maximum(regrets, 0) if self.plus else regrets, own_reach[:, None] * strategy

    def policy(self, state: State, obs: Observation) -> Categorical:
        assert obs.legal is not None
        return Categorical(regret_matching(state.average(obs.value), obs.legal))
