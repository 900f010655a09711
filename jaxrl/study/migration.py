"""Bringing a stored study from an earlier format to the present one."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.agents import QLearning, Sarsa
from jaxrl.approximators import Tiles, default_approximator
from jaxrl.approximators.choice import default_for_action_values
from jaxrl.core.experience import Observation
from jaxrl.core.spaces import discrete
from jaxrl.engine.results import Arrays
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import SpacesOnly
from jaxrl.rules.replay import RowLayout
from jaxrl.study.encoding import Decoder

FORMAT = 2
_LINEAR_BY_DEFAULT = "linear_by_default"
_ADDED_LEAVES = {
    # TD(λ) put off none of its passes.
    ".deferred.credit": 0,
    ".deferred.scale": 1,
    ".deferred.steps": 0,
    # `bayes` took rewards to be free of noise, and of size 1.
    ".squared_deviations.data": 0,
    ".largest_reward.data": 1,
    # `dqn` learned in the environment's own units.
    ".unit.chosen": 1,
}

# Format 1 went by class names. These were private, and every agent's state was called State.
_RENAMED = {
    "_Learned": "LearnedPolicy",
    "_BoxIndex": "BoxIndex",
    "_TileIndex": "TileIndex",
    "_Perceptron": "Perceptron",
    "_Applied": "LinenModule",
}
_STATE_WITH_FIELD = {
    "draft": "DirectState",
    "foreseen": "TDState",
    "turn": "ActiveADPState",
    "sampled": "BayesState",
    "promised": "SarsaState",
    "actor_trace": "ActorCriticState",
    "replay": "DQNState",
    "baseline": "ReinforceState",
    "unit": "PPOState",
    "luck": "PegasusState",
    "asked": "CloningState",
    "mixture": "FeatureMatchingState",
    "descent": "MaxEntropyState",
}


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """The description in a manifest of any format."""
    if manifest["format"] == FORMAT:
        return manifest["study"]
    # Format 1 did not record what the user's code computed, so no study that has any is the same as one of those.
    description = _from_format_1(manifest["study"]) | {"code": {}}
    description = _with_none_for(_defaults_that_still_hold(manifest), description)
    spaces = Decoder({})(_boxes_in(manifest.get("spaces", [])))
    if any(isinstance(default_for_action_values(space), Tiles) for space in spaces):
        description[_LINEAR_BY_DEFAULT] = True
    return description


def _defaults_that_still_hold(manifest: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Format 1's defaults for fields that now default to None, where None stands for them throughout this study."""
    defaults: dict[str, dict[str, float]] = {"Bayes": {"period": 20, "prior_scale": 2.0}}
    if _has_only_lookups_and_discrete_actions(manifest):
        defaults["ActorCritic"] = {"learning_rate": 0.03, "critic_rate": 0.06}
    if not _may_have_tables(manifest):
        defaults["Pegasus"] = {"spread": 0.2, "scenarios": 4}
    return defaults


def _has_only_lookups_and_discrete_actions(manifest: dict[str, Any]) -> bool:
    """That is, tables, boxes or tiles."""
    if re.search(r'"(mlp|network|linear)"', json.dumps(manifest["study"]), re.IGNORECASE):
        return False
    spaces = manifest.get("spaces", [])
    is_linear_by_default = any(box["fields"]["cuts"] is None for box in _boxes_in(spaces))
    return not is_linear_by_default and all(each["fields"]["action_space"]["type"] == "Discrete" for each in spaces)


def _may_have_tables(manifest: dict[str, Any]) -> bool:
    spaces = manifest.get("spaces", [])
    return len(_boxes_in(spaces)) < len(spaces)


def _with_none_for(defaults: dict[str, dict[str, float]], node: Any) -> Any:
    match node:
        case list():
            return [_with_none_for(defaults, each) for each in node]
        case {"type": str(name), "fields": dict(fields)} if name in defaults:
            dropped = {field: None for field, value in defaults[name].items() if fields.get(field) == value}
            return node | {"fields": fields | dropped}
        case dict():
            return {key: _with_none_for(defaults, value) for key, value in node.items()}
    return node


def _boxes_in(spaces: list[Any]) -> list[Any]:
    observations = (_from_format_1(each["fields"]["observation_space"]) for each in spaces)
    return [space for space in observations if space["type"] == "Box"]


def migrated_agent(agent: Agent[Any], description: dict[str, Any], env: SpacesOnly) -> Agent[Any]:
    """With the approximator that it was trained with, where format 1's default for Q was linear and not tiles."""
    if description.get(_LINEAR_BY_DEFAULT) and isinstance(agent, QLearning | Sarsa) and agent.approximator is None:
        return dataclasses.replace(agent, approximator=default_approximator(env.observation_space))
    return agent


def _from_format_1(node: Any) -> Any:
    match node:
        case list():
            return list(map(_from_format_1, node))
        case {"function": "_itself"}:
            return {"type": "StateIndex", "fields": {}}
        case {"function": str(name)}:
            return {"function": name}
        case {"type": str(name), "fields": dict(fields)}:
            if name == "State":
                name = next(_STATE_WITH_FIELD[field] for field in fields if field in _STATE_WITH_FIELD)
            return {"type": _RENAMED.get(name, name), "fields": _values(fields)}
        case dict():
            return _values(node)
    return node


def _values(mapping: dict[str, Any]) -> dict[str, Any]:
    return {name: _from_format_1(value) for name, value in mapping.items()}


def added_leaves(names: Sequence[str], shapes: Any) -> Arrays:
    """For a state with these leaves, the values of any that format 1 did not have."""
    leaves = zip(names, jax.tree.leaves(shapes), strict=True)
    return {
        name: np.full(leaf.shape, _ADDED_LEAVES[name], leaf.dtype) for name, leaf in leaves if name in _ADDED_LEAVES
    }


def migrated_leaves(leaves: Arrays, env: SpacesOnly) -> Arrays:
    """The arrays of one group's learned states, by path, in the present layout. Only `keep_buffers` stored these."""
    result: Arrays = {}
    for path, array in leaves.items():
        if path.endswith(".replay.rows.data"):
            result |= {f"{path}[{name!r}]": rows for name, rows in _replay_rows_by_type(array, env).items()}
        else:
            # Adam's moments were the whole of the optimiser's state, and are now the first link of its chain.
            result[re.sub(r"\.moments\.data\.(?=count|mu|nu)", ".moments.data[0].", path)] = array
    return result


def _replay_rows_by_type(rows: np.ndarray, env: SpacesOnly) -> Arrays:
    """From rows of floats, [..., entry], that each held a whole transition, without its legal actions."""
    actions = discrete(env.action_space, "DQN")

    def repack(row: Array) -> dict[str, Array]:
        example = env.example_transition()
        _, unravel = ravel_pytree(example._replace(obs=example.obs.value, next_obs=example.next_obs.value))
        step = unravel(row)
        obs, next_obs = (Observation(value, actions.fixed_mask(value)) for value in (step.obs, step.next_obs))
        return RowLayout.of(example).pack(step._replace(obs=obs, next_obs=next_obs))

    with jax.enable_x64(rows.dtype == np.float64):
        by_type = jax.vmap(repack)(jnp.reshape(rows, (-1, rows.shape[-1])))
    return {name: np.asarray(array).reshape(*rows.shape[:-1], -1) for name, array in by_type.items()}
