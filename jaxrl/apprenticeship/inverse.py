"""What the inverse RL methods share."""

import dataclasses
from typing import Any, Self, TypeVar

import numpy as np
from jax import Array

from jaxrl.agents.fixed_policy import as_table
from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.apprenticeship.rewards import Rewarded
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Update
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import have_same_meaning
from jaxrl.interface.adapters import EnvironmentLike, as_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Offline
from jaxrl.interface.environment import Environment
from jaxrl.planning import iteration
from jaxrl.planning.solution import Solution

State = TypeVar("State")
DISTANCE = Metric("distance", better="lower", over_steps="last", over_seeds="median")
CONVERGED = Metric("converged", better="higher", over_steps="last", bounds=(0, 1))
_PLANNING_ERROR = 1e-3


def _as_expert_data(given: Any) -> Any:
    if isinstance(given, Solution):
        return given.policy
    return given if isinstance(given, np.ndarray | Array) else Demonstrations.of(given)


def data_field() -> Any:
    return fields.data(domain=fields.Converted("demonstrations, or a solution", _as_expert_data))


class InverseAgent(Agent[State]):
    """Looks for the weights θ of a reward θ · f under which its feature expectations μ match the expert's.

    Its state has the attributes `weights`, `distance` (from the expert's μ) and `converged`.

    Attributes:
        data: demonstrations, or for exact expectations the expert's policy as a table.
        recorded_in: the environment of the demonstrations, if that is not the run's own.
        world: the run's own environment, which `prepare` sets.
    """

    data: Any
    demonstrations: int | None
    features: Any
    iterations: Any
    most_discount: float
    recorded_in: EnvironmentLike | None
    world: EnvironmentLike | None

    collection = Offline()
    metrics = DISTANCE, CONVERGED

    def __check_init__(self) -> None:
        if isinstance(self.data, Demonstrations):
            self.data.check_count(self.demonstrations)
        elif self.demonstrations is not None:
            raise InputError("demonstrations has no meaning when the expert is given as a policy.")

    def prepare(self, env: Environment) -> Self:
        if self.recorded_in is not None:
            if not env.has_mdp:
                raise InputError("recorded_in needs a finite environment, in which to plan again.")
            source = as_environment(self.recorded_in)
            same_states = have_same_meaning(source.observation_space, env.observation_space)
            if not (same_states and have_same_meaning(source.action_space, env.action_space)):
                raise InputError("recorded_in must have the same states and actions as the environment.")
        if not isinstance(self.data, Demonstrations):
            as_table(self.data, env)  # This checks the expert's policy.
        return dataclasses.replace(self, world=env)  # type: ignore[type-var]

    def source(self) -> Rewarded:
        """The environment of the demonstrations, with θ = 0."""
        return self._with_zero_reward(self.world if self.recorded_in is None else self.recorded_in)

    def recovered(self, state: Any) -> Rewarded:
        """The run's own environment, paying the recovered reward."""
        return self._with_zero_reward(self.world).with_weights(state.weights)

    def _with_zero_reward(self, env: EnvironmentLike | None) -> Rewarded:
        assert env is not None, "prepare comes first."
        return Rewarded.zero(as_environment(env), self.features, self.most_discount)

    def expert_expectations(self, key: Array, from_model: bool) -> Array:
        """μ of the expert, [feature]."""
        if not isinstance(self.data, Demonstrations):
            return self.source().exact_expectations(self.data)
        is_used = self.data.draw_episodes(key, self.demonstrations)
        return self.source().sampled_expectations(self.data, is_used, from_model)


def with_metrics(state: Any) -> Update[Any]:
    return Update(state, {DISTANCE.name: state.distance, CONVERGED.name: state.converged})


def optimal_policy(env: Environment) -> Array:
    """Actions, [state]."""
    return iteration.faster_planner(env.mdp(), _PLANNING_ERROR / (1 - env.discount)).policy
