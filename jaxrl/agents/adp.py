"""Passive adaptive dynamic programming."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.fixed_policy import FixedPolicy, PassiveAgent, policy_field
from jaxrl.agents.model import Model, outcomes_field
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.structs import struct
from jaxrl.interface.environment import Environment
from jaxrl.planning import chains


@struct
class ADP(PassiveAgent[Model]):
    """Learns the transition model under a fixed policy by counting, and solves it for the utilities.

        U(s) = Σ N(s, s′) / N(s) · (R(s, s′) + γ U(s′))

    Acting does not need U, so the equations are solved, exactly, only when it is asked for.
    """

    policy: FixedPolicy = policy_field()
    outcomes: int | None = outcomes_field()

    def init(self, key: Array, env: Environment) -> Model:
        return Model.empty(env, self.outcomes, merge_actions=True)

    def update(self, key: Array, model: Model, step: Transition) -> Model:
        # The policy is fixed, so the model treats whatever it does as one action.
        return model.add(step._replace(action=jnp.zeros((), jnp.int32)))

    def utility(self, model: Model, obs: Observation) -> Array:
        only_action = jax.tree.map(lambda array: array[:, 0], model)
        return chains.utilities(only_action.backups())[obs.value]
