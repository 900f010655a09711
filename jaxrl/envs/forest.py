"""Forest management, the usual test of planners at scale."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import fields
from jaxrl.core.experience import Outcome
from jaxrl.core.mdp import MDP
from jaxrl.core.spaces import Discrete
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment


@struct
class Forest(Environment):
    """pymdptoolbox's forest: let the trees age and risk a fire, or cut them and start again.

    The state is their age, and it never terminates. Cutting pays 0 at age 0, `cut_reward` at the oldest age, and 1
    between. Waiting pays `wait_reward` at the oldest age, and otherwise 0.
    """

    ages: int = fields.whole(3, "The number of states.", low=2, high=20_000_000, static=True)
    fire: float = fields.real(0.1, "Probability that a forest left standing burns, back to age 0.", low=0, high=1)
    wait_reward: float = fields.real(4.0, "Reward for leaving the oldest forest standing.")
    cut_reward: float = fields.real(2.0, "Reward for cutting the oldest forest.")
    discount: float = fields.discount(0.96)
    time_limit: int = fields.time_limit(100)

    action_space = Discrete(2, ("wait", "cut"))

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.ages)

    def _outcome(self, age: Array, action: Array, burns: Array) -> Outcome:
        cuts = action == 1
        is_oldest = age == self.ages - 1
        reward_if_oldest = jnp.where(cuts, self.cut_reward, self.wait_reward)
        reward_if_younger = jnp.where(cuts & (age > 0), 1, 0)
        reward = jnp.where(is_oldest, reward_if_oldest, reward_if_younger)
        older = jnp.where(is_oldest, age, age + 1)
        next_age = jnp.where(cuts | burns, 0, older)
        return Outcome(next_age, reward, terminated=jnp.zeros_like(is_oldest))

    def reset(self, key: Array) -> Array:
        return jnp.zeros((), jnp.int32)

    def step(self, key: Array, state: Array, action: Array) -> Outcome:
        return self._outcome(state, action, jax.random.bernoulli(key, self.fire))

    def observe(self, state: Array) -> Array:
        return state

    def mdp(self) -> MDP:
        # Each array is [state, action, outcome], where outcome 1 is a fire.
        age, action, burns = jnp.indices((self.ages, 2, 2), jnp.int32)
        successors, rewards, terminated = self._outcome(age, action, burns == 1)
        probabilities = jnp.where(burns == 1, self.fire, 1 - self.fire)
        start_probabilities = jnp.zeros(self.ages).at[0].set(1)
        return MDP(successors, probabilities, rewards, terminated, start_probabilities, self.discount)
