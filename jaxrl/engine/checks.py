"""What is checked of the user's environments before they are solved or trained in."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, distinct, group, map_exactly
from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.protocols import is_finite
from jaxrl.core.structs import is_traced
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import identity
from jaxrl.planning.solution import model_of, model_shape, model_size

_SLACK = 1e-5


def check_environments(envs: Sequence[Any]) -> None:
    """Drop any programs that were made from their code as it used to be, and refuse a model that is not one."""
    different, _ = distinct(envs)
    for positions in group(different):
        alike = [different[position] for position in positions]
        if not has_user_code(alike[0]):
            continue
        identity.of_environment(alike[0])
        if is_finite(alike[0]) and not is_traced(alike):
            _check_models(alike)


def _faults(model: MDP) -> dict[str, Array]:
    """For each rule, which [state, action] or [state] break it."""
    possible = model.probabilities > 0
    totals = model.probabilities.sum(axis=-1)
    return {
        "the probabilities must be 0 or more": ~jnp.all(model.probabilities >= 0, axis=-1),
        "the probabilities must sum to 1, or to 0 if it is unavailable": (jnp.abs(totals - 1) > _SLACK) & (totals != 0),
        "a successor is not a state": jnp.any((model.successors < 0) | (model.successors >= len(totals)), axis=-1),
        "a reward is not finite": jnp.any(possible & ~jnp.isfinite(model.rewards), axis=-1),
        "start must be probabilities that sum to 1": ~(model.start >= 0) | (jnp.abs(model.start.sum() - 1) > _SLACK),
    }


def _is_faulty(env: Any) -> Array:
    return jnp.stack([broken.any() for broken in _faults(env.mdp()).values()]).any()


def _check_models(envs: Sequence[Any]) -> None:
    model, actions = model_shape(envs[0]), envs[0].action_space.size
    shapes = {each.shape for each in (model.successors, model.probabilities, model.rewards, model.terminated)}
    if len(shapes) > 1 or model.successors.shape[:-1] != (*model.start.shape, actions):
        raise InputError(f"mdp() must give four arrays of one shape, [state, {actions}, outcome], not {shapes}.")
    faulty = map_exactly(_is_faulty, Batch.of(envs), len(envs), model_size(envs[0]))
    if faulty.any():
        env = envs[int(np.argmax(faulty))]
        rule, broken = next(fault for fault in _faults(model_of(env)).items() if fault[1].any())
        state, *action = np.argwhere(broken)[0]
        where = f" for action {action[0]} in state {state}" if action else ""
        raise InputError(f"In the mdp() of {type(env).__name__}{where}, {rule}.")
