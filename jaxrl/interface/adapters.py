"""Adapting users' own classes to the contracts. Only the adapters look for a member by its name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Never, Protocol, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.changes import changing_fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Outcome, Transition
from jaxrl.core.mdp import MDP
from jaxrl.core.metrics import Metric
from jaxrl.core.spaces import ActionSpace, Box, Discrete, Space, as_space, described
from jaxrl.core.structs import struct
from jaxrl.core.user_code import is_ours
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import Changing
from jaxrl.interface.collection import Collection, Rollouts, SingleSteps
from jaxrl.interface.environment import Environment


class SimpleAgent(Protocol):
    """An agent of four methods, which get the bare observation. It may also have `utility` and `collects`."""

    # It gets the environment as the user gave it. `Never` lets a class name whichever type of environment it needs.
    def init(self, key: Array, env: Never, /) -> Any: ...

    def act(self, key: Array, state: Any, obs: Any, /) -> Any: ...

    def update(self, key: Array, state: Any, step: Transition, /) -> Any: ...

    def policy(self, state: Any, obs: Any, /) -> Any: ...


class SimpleEnvironment(Protocol):
    """It may also have the methods `legal`, `mdp` and `potential`, and `metrics` and `return_bounds`."""

    @property
    def discount(self) -> float: ...

    @property
    def time_limit(self) -> int: ...

    @property
    def observation_space(self) -> Space | Mapping[str, Any]: ...

    @property
    def action_space(self) -> ActionSpace: ...

    def reset(self, key: Array, /) -> Any: ...

    def step(self, key: Array, state: Any, action: Array, /) -> Outcome | tuple[Any, Any, Any]: ...

    def observe(self, state: Any, /) -> Any: ...


AgentLike = Agent[Any] | SimpleAgent
EnvironmentLike = Environment | SimpleEnvironment
_AGENT_METHODS = "init", "act", "update", "policy"
_ENVIRONMENT_MEMBERS = "reset", "step", "observe", "observation_space", "action_space", "discount", "time_limit"


def as_agent(agent: AgentLike) -> Agent[Any]:
    return agent if isinstance(agent, Agent) else AdaptedAgent(agent)


def as_environment(env: EnvironmentLike) -> Environment:
    """A user's subclass of `Environment` is adapted too, so that it may give a dict of spaces and is checked alike."""
    if isinstance(env, Changing):
        return env
    adapted = env if isinstance(env, Environment) and is_ours(type(env)) else AdaptedEnvironment(env)
    return Changing(adapted) if changing_fields(adapted) else adapted


def original(adapted: Agent[Any] | Environment) -> Any:
    """The object that the user gave."""
    if isinstance(adapted, AdaptedAgent):
        return adapted.agent
    if isinstance(adapted, Changing):
        return original(adapted.env)
    return adapted.env if isinstance(adapted, AdaptedEnvironment) else adapted


def is_agent(thing: object) -> bool:
    """Rather than an environment."""
    return hasattr(thing, "update") and not hasattr(thing, "reset")


def check_agent_members(agent: object) -> None:
    _require_members(agent, "agent", _AGENT_METHODS)
    if not isinstance(agent, Agent):
        _refuse_ignored_declarations(agent)
    elif not is_ours(type(agent)):
        _refuse_hidden_members(agent, Agent)
        if not isinstance(agent.collection, Collection):
            raise InputError(f"collection must be one such as jaxrl.Rollouts(128, 4), not {agent.collection!r}.")
        if not _is_tuple_of_metrics(agent.metrics):
            raise InputError(f'metrics must be a tuple such as (jaxrl.Metric("loss"),), not {agent.metrics!r}.')


def _refuse_ignored_declarations(agent: object) -> None:
    """Values of these types can only be meant as declarations, so the author has forgotten the base class."""
    metrics = getattr(agent, "metrics", None)
    if (_is_tuple_of_metrics(metrics) and metrics) or isinstance(getattr(agent, "collection", None), Collection):
        raise InputError(f"To declare metrics or a collection, {type(agent).__name__} must inherit from jaxrl.Agent.")


def check_environment_members(env: object) -> None:
    _require_members(env, "environment", _ENVIRONMENT_MEMBERS)
    if isinstance(env, Environment) and not is_ours(type(env)):
        _refuse_hidden_members(env, Environment)


def _require_members(thing: object, kind: str, names: tuple[str, ...]) -> None:
    if missing := [name for name in names if not hasattr(thing, name)]:
        raise InputError(f"{type(thing).__name__} is not an {kind}: it has no {', '.join(missing)}.")


def _refuse_hidden_members(thing: Any, contract: type) -> None:
    """A field of the user's with the name of one of the contract's members would be taken for that member."""
    users_classes = [kind for kind in type(thing).__mro__ if not is_ours(kind)]
    declared = {name for kind in users_classes for name in vars(kind).get("__annotations__", ())}
    for name in sorted(declared & _field_names(thing)):
        if name in vars(contract):
            raise InputError(f"The field {name} of {type(thing).__name__} hides {contract.__name__}.{name}. Rename it.")


def _field_names(thing: Any) -> set[str]:
    return {spec.name for spec in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()


def has_method(thing: object, name: str) -> bool:
    """A field is never taken for a method, whatever it holds."""
    return name not in _field_names(thing) and callable(getattr(thing, name, None))


def _is_tuple_of_metrics(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, Metric) for each in value)


@struct
class AdaptedAgent(Agent[Any]):
    agent: SimpleAgent

    def init(self, key: Array, env: Environment) -> Any:
        return self.agent.init(key, original(env))

    def act(self, key: Array, state: Any, obs: Observation) -> Any:
        return self.agent.act(key, state, obs.value)

    def update(self, key: Array, state: Any, step: Transition) -> Any:
        return self.agent.update(key, state, step._replace(obs=step.obs.value, next_obs=step.next_obs.value))

    def policy(self, state: Any, obs: Observation) -> Any:
        return self.agent.policy(state, obs.value)

    def utility(self, state: Any, obs: Observation) -> Array:
        if not self.estimates_utility:
            return super().utility(state, obs)
        return self.agent.utility(state, obs.value)  # type: ignore[attr-defined]

    @property
    def collection(self) -> Collection:
        shape = getattr(self.agent, "collects", None)
        return Rollouts(*shape) if isinstance(shape, tuple | list) and len(shape) == 2 else SingleSteps()

    @property
    def estimates_utility(self) -> bool:
        return has_method(self.agent, "utility")

    @property
    def class_name(self) -> str:
        return type(self.agent).__name__


@struct
class AdaptedEnvironment(Environment):
    env: SimpleEnvironment

    @property
    def _with_optional_methods(self) -> Environment:
        """`env`, typed for a call to a method that it has been found to have."""
        return cast(Environment, self.env)

    @property
    def discount(self) -> float:
        return self.env.discount

    @property
    def time_limit(self) -> int:
        return self.env.time_limit

    @property
    def observation_space(self) -> Space:
        return as_space(self.env.observation_space, "observation_space")

    @property
    def action_space(self) -> ActionSpace:
        space = self.env.action_space
        if not (isinstance(space, Discrete) or (isinstance(space, Box) and space.is_float)):
            raise InputError(f"action_space must be a jaxrl.Discrete or a jaxrl.Box of floats, not {space!r}.")
        if isinstance(space, Discrete) and space.available is not None and space.available.array.ndim == 2:
            states = self.observation_space
            if not (isinstance(states, Discrete) and states.size == len(space.available.array)):
                raise InputError(
                    f"available has {len(space.available.array):,} rows, but needs one for each state of {states}."
                )
        return space

    def reset(self, key: Array) -> Any:
        return self.env.reset(key)

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        return Outcome.of(self.env.step(key, state, action))

    def observe(self, state: Any) -> Any:
        return self.env.observe(state)

    def legal(self, state: Any) -> Array | None:
        fixed_mask = super().legal(state)
        if not self.computes_legal_actions:
            return fixed_mask
        if not isinstance(self.action_space, Discrete):
            raise InputError("legal() needs discrete actions.")
        legal = jnp.asarray(self._with_optional_methods.legal(state))
        if legal.shape != (self.action_space.size,):
            raise InputError(f"legal() must give {self.action_space.size} flags, not {described(legal)}.")
        if legal.dtype != bool:
            # Numbers could be the legal actions themselves, or a mask of 0 and −∞ to add to logits.
            raise InputError(f"legal() must give booleans, not {legal.dtype}. For 0 and 1, add `.astype(bool)`.")
        return legal if fixed_mask is None else legal & fixed_mask

    def mdp(self) -> MDP:
        if not self.has_mdp:
            return super().mdp()
        model = self._with_optional_methods.mdp()
        actions = self.action_space
        if not isinstance(actions, Discrete) or actions.available is None or model.instant is not None:
            return model
        # The planner must not count on an action that the fixed mask keeps from the agents.
        mask = np.broadcast_to(actions.available.array, (self.observation_space.size, actions.size))
        return dataclasses.replace(model, probabilities=jnp.where(mask[..., None], model.probabilities, 0))

    def potential(self, obs: Any) -> Array:
        return self._with_optional_methods.potential(obs) if self.has_potential else super().potential(obs)

    def outline(self, obs: Any) -> np.ndarray:
        return self._with_optional_methods.outline(obs) if self.has_outline else super().outline(obs)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        declared = getattr(self.env, "metrics", ())
        return tuple(declared) if _is_tuple_of_metrics(declared) else ()

    @property
    def return_bounds(self) -> tuple[float, float]:
        return getattr(self.env, "return_bounds", super().return_bounds)

    @property
    def observation_bounds(self) -> Space:
        if isinstance(self.env, Environment):
            return as_space(self.env.observation_bounds, "observation_bounds")
        return self.observation_space

    @property
    def has_mdp(self) -> bool:
        return self.env.has_mdp if isinstance(self.env, Environment) else has_method(self.env, "mdp")

    @property
    def computes_legal_actions(self) -> bool:
        return self.env.computes_legal_actions if isinstance(self.env, Environment) else has_method(self.env, "legal")

    @property
    def has_potential(self) -> bool:
        return self.env.has_potential if isinstance(self.env, Environment) else has_method(self.env, "potential")

    @property
    def has_outline(self) -> bool:
        return isinstance(self.env, Environment) and self.env.has_outline

    @property
    def class_name(self) -> str:
        return type(self.env).__name__


def is_game(thing: object) -> bool:
    return has_method(thing, "player") and has_method(thing, "legal")


def refuse_game(env: object, user: str) -> None:
    if is_game(env):
        raise InputError(f"{user} takes an environment with one agent, and not a game for two players.")
