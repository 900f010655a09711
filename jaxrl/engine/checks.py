"""What is checked of the user's environments before they are solved or trained in."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents import Random
from jaxrl.core.batches import Batch, distinct, distinct_rows, group, map_exactly
from jaxrl.core.draws import example_draw
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Transition
from jaxrl.core.mdp import MDP
from jaxrl.core.structs import as_arrays, is_traced
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import identity
from jaxrl.interface.adapters import original
from jaxrl.interface.changing import extremes
from jaxrl.interface.environment import Environment, state_observations
from jaxrl.interface.episodes import Actor, play
from jaxrl.planning.solution import model_of, model_shape, model_size

_SLACK = 1e-5
_STEPS_TO_CHECK_LEGAL = 2000
# Environments with one model are played for so many stretches of so many steps, and may differ by so many errors.
_STRETCHES = 64
_STRETCH_STEPS = 100
_MOST_STANDARD_ERRORS = 8


def check_environments(envs: Sequence[Environment], are_played: bool = False) -> None:
    """Drop any programs that were made from their code as it used to be, and refuse a model that is not one.

    If they `are_played` as well as solved, their models are also held against their steps.
    """
    different, _ = distinct(envs)
    for positions in group(different):
        alike = [different[position] for position in positions]
        if not has_user_code(alike[0]):
            continue
        identity.of_environment(alike[0])
        if alike[0].has_mdp and not is_traced(alike):
            moments = [moment for env in alike for moment in extremes(example_draw(env))]
            _check_models(moments)
            if moments[0].computes_legal_actions:
                _check_legal_actions(moments)
            if are_played and len(moments) > 1:
                _check_models_follow_fields(moments)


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


def _is_faulty(env: Environment) -> Array:
    return jnp.stack([broken.any() for broken in _faults(env.mdp()).values()]).any()


def _check_models(envs: Sequence[Environment]) -> None:
    model = model_shape(envs[0])
    actions = envs[0].action_space.size
    shapes = {each.shape for each in (model.successors, model.probabilities, model.rewards, model.terminated)}
    if len(shapes) > 1 or model.successors.shape[:-1] != (*model.start.shape, actions):
        raise InputError(f"mdp() must give four arrays of one shape, [state, {actions}, outcome], not {shapes}.")
    faulty = map_exactly(_is_faulty, Batch.of(envs), len(envs), model_size(envs[0]))
    if faulty.any():
        env = envs[int(np.argmax(faulty))]
        rule, broken = next(fault for fault in _faults(model_of(env)).items() if fault[1].any())
        state, *action = np.argwhere(broken)[0]
        where = f" for action {action[0]} in state {state}" if action else ""
        raise InputError(f"In the mdp() of {env.class_name}{where}, {rule}.")


def _check_models_follow_fields(envs: Sequence[Environment]) -> None:
    """A swept field that step() reads and mdp() does not would give every value the exact scores of one.

    A field such as the noise in a reward rightly leaves the model as it is, and then the mean reward stays too.
    """
    summaries = map_exactly(_summary_of_model, Batch.of(envs), len(envs), model_size(envs[0]))
    firsts, models = distinct_rows([summaries], len(envs))
    if len(firsts) == len(envs):
        return
    rewards = np.asarray(_rewards_of_random_play(Batch.of(envs), np.arange(len(envs))), float)
    differences = rewards - rewards[firsts[models]]
    allowed = _MOST_STANDARD_ERRORS * differences.std(axis=1) / _STRETCHES**0.5 + _SLACK * np.abs(rewards).max(axis=1)
    earns_otherwise = np.abs(differences.mean(axis=1)) > allowed
    if earns_otherwise.any():
        place = int(np.argmax(earns_otherwise))
        first, second = original(envs[firsts[models[place]]]), original(envs[place])
        raise InputError(
            f"mdp() gives one model for {first} and for {second}, but step() earns more in one than in the other. "
            "Make mdp() follow every field that step() does."
        )


def _summary_of_model(env: Environment) -> Array:
    """A few numbers that are equal only for the same model and time limit, but for chance."""
    model = env.mdp()
    parts = model.successors, model.probabilities, model.rewards, model.terminated, model.start, model.discount

    def weighted_total(part: Array) -> Array:
        return jnp.sum(jnp.nan_to_num(jnp.ravel(part)) * jnp.sin(1.0 + jnp.arange(jnp.size(part))))

    return jnp.stack([weighted_total(jnp.asarray(part, float)) for part in (*parts, env.time_limit)])


@jax.jit
def _rewards_of_random_play(envs: Batch, numbers: Array) -> Array:
    """The total of each stretch, [environment, stretch]. All the environments meet the same random numbers."""

    def totals(env: Environment, _: Array) -> Array:
        keys = jax.random.split(jax.random.key(0), _STRETCHES)
        return jax.vmap(lambda key: _play_at_random(env, key, _STRETCH_STEPS).reward.sum())(keys)

    return envs.map(totals, numbers)


def _play_at_random(env: Environment, key: Array, steps: int) -> Transition:
    _, played = play(Actor(Random(), Random().init(key, env), as_arrays(env)), key, steps)
    return played.transition


def _check_legal_actions(envs: Sequence[Environment]) -> None:
    """Exact scores take the legal actions from the model, so random play must find `legal` to agree with it."""
    for env, state in zip(envs, _states_of_disagreement(Batch.of(envs), np.arange(len(envs))).tolist(), strict=True):
        if state >= 0:
            raise InputError(
                f"In state {env.observation_space.labels[state]} of {env.class_name}, legal() and mdp() disagree. "
                "In mdp(), give probabilities of 0 to the illegal actions, and to no others."
            )


@jax.jit
def _states_of_disagreement(envs: Batch, numbers: Array) -> Array:
    """One such state for each environment, or −1 if none was met."""

    def search(env: Environment, number: Array) -> Array:
        obs = _play_at_random(env, jax.random.key(number), _STEPS_TO_CHECK_LEGAL).obs
        legal_in_model = jax.tree.map(lambda leaf: leaf[obs.value], state_observations(env)).legal
        return jnp.max(jnp.where(jnp.any(obs.legal != legal_in_model, axis=1), obs.value, -1))

    return envs.map(search, numbers)
