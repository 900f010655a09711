"""Passive adaptive dynamic programming."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxrl.agents import fixed_policy, model
from jaxrl.agents.model import Model
from jaxrl.core.protocols import Environment, Transition
from jaxrl.core.structs import struct
from jaxrl.planning import chains


@struct
class ADP:
    """Learns the transition model under a fixed policy by counting, and solves it for the utilities.

        U(s) = Σ N(s, s′) / N(s) · (R(s, s′) + γ U(s′))

    Acting does not need U, so the equations are solved, exactly, only when it is asked for.
    """

    policy: Any = fixed_policy.policy_field()
    outcomes: int | None = model.outcomes_field()
    passive: ClassVar[bool] = True

    prepare = fixed_policy.prepare
    act = fixed_policy.act

    def init(self, key: Array, env: Environment) -> Model:
        return Model.empty(env, self.outcomes, merge_actions=True)

    def update(self, key: Array, seen: Model, step: Transition) -> Model:
        return seen.after(step._replace(action=jnp.zeros((), jnp.int32)))

    def utility(self, seen: Model, obs: Array) -> Array:
        return chains.utilities(seen.backups().following(jnp.zeros(len(seen.counts), jnp.int32)))[obs]
