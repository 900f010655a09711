"""What the inverse RL methods share. Each function serves as a method of both."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrl.agents import fixed_policy
from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.apprenticeship.rewards import Rewarded
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import is_finite
from jaxrl.planning import chains, iteration
from jaxrl.planning.solution import Solution

_PLANNING_ERROR = 1e-3


def check(agent: Any) -> None:
    """`data` is demonstrations, or for exact expectations a solution, whose policy is the expert's."""
    if isinstance(agent.data, Solution):
        vars(agent)["data"] = agent.data.policy
    elif not hasattr(agent.data, "shape"):
        vars(agent)["data"] = Demonstrations.of(agent.data)
        agent.data.check_count(agent.demonstrations)
    if agent.demonstrations is not None and not isinstance(agent.data, Demonstrations):
        raise InputError("demonstrations has no meaning when the expert is given as a policy.")


def prepare(agent: Any, env: Any) -> Any:
    if agent.recorded_in is not None and not (is_finite(env) and getattr(agent, "learner", None) is None):
        raise InputError("recorded_in needs a finite environment, in which to plan again.")
    for space in ("observation_space", "action_space") if agent.recorded_in is not None else ():
        if getattr(agent.recorded_in, space).labels != getattr(env, space).labels:
            raise InputError("recorded_in must have the same states and actions as the environment.")
    if not isinstance(agent.data, Demonstrations):
        fixed_policy.as_table(agent.data, env)
    return dataclasses.replace(agent, world=env)


def source(agent: Any) -> Rewarded:
    """The world of the demonstrations, with no reward yet."""
    return Rewarded.blank(agent.recorded_in or agent.world, agent.features, agent.most_discount)


def expert_expectations(agent: Any, key: Array, from_model: bool) -> Array:
    if not isinstance(agent.data, Demonstrations):
        return source(agent).exact_expectations(agent.data)
    return source(agent).sampled_expectations(agent.data, agent.data.chosen(key, agent.demonstrations), from_model)


def optimal_policy(world: Rewarded) -> Array:
    model = world.mdp()
    planner = iteration.policy_iteration if len(model.start) <= chains.MOST_DENSE else iteration.value_iteration
    return planner(model, _PLANNING_ERROR / (1 - world.discount)).policy


def recovered(agent: Any, state: Any) -> Rewarded:
    """The run's own environment, paying the recovered reward."""
    return Rewarded.blank(agent.world, agent.features, agent.most_discount).paying(state.weights)


def measures(agent: Any, state: Any) -> dict[str, Array]:
    return {"distance": state.distance, "converged": jnp.asarray(state.converged, float)}
