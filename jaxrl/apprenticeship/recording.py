"""Recording episodes of a policy."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents import fixed_policy
from jaxrl.agents.fixed_policy import FixedPolicy
from jaxrl.agents.random import UniformPolicy
from jaxrl.core import fields
from jaxrl.core.distributions import checked_sample
from jaxrl.core.errors import InputError
from jaxrl.core.structs import struct
from jaxrl.core.trials import Trials
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import identity, loop
from jaxrl.rules import returns

MOST_STEPS = 50_000_000
_STEPS_AT_ONCE, _EPISODES_AT_ONCE = 128, 256


@struct
class Expert:
    """Follows a policy, but with probability `noise` takes a uniformly random action."""

    policy: FixedPolicy
    blunder: UniformPolicy | None
    noise: float = fields.real(0.0, "The probability of a random action.", 0, 1)

    def act(self, key: Array, state: None, obs: Array) -> Array:
        policy_key, noise_key, blunder_key = jax.random.split(key, 3)
        action = checked_sample(self.policy(None, obs), policy_key)
        if self.blunder is None:
            return action
        return jnp.where(jax.random.bernoulli(noise_key, self.noise), self.blunder(obs).sample(blunder_key), action)


@jax.jit
def _play(expert: Expert, env: Any, key: Array, numbers: Array, round_: int, episodes: Any) -> tuple[Any, loop.Played]:
    def one(number: Array, episode: Any) -> tuple[Any, loop.Played]:
        own = jax.random.fold_in(jax.random.fold_in(key, number), round_)
        last, played = loop.play(expert, env, None, own, _STEPS_AT_ONCE, episode)
        steps = played.transition
        applied, _ = jax.vmap(env.action_space.clip_and_check)(steps.action, steps.obs)
        return last, played._replace(transition=steps._replace(action=applied))

    return jax.vmap(one)(numbers, episodes)


def record(key: Array, env: Any, policy: Any, episodes: int, noise: float) -> Trials:
    """An episode depends only on the key and on its number, so more episodes begin with the same ones."""
    expert = Expert(fixed_policy.fitted(policy, env), UniformPolicy(env.action_space) if noise else None, noise)
    expert, env = loop.as_arrays((expert, env))
    identity.of_environment(env)
    if has_user_code(expert):
        identity.of_function(Expert.act, expert, key, None, env.observation_space.example)
    parts, total = [], 0
    for first in range(0, episodes, _EPISODES_AT_ONCE):
        numbers = np.arange(first, first + _EPISODES_AT_ONCE)
        running, states, round_ = numbers < episodes, None, 0
        while running.any():
            states, played = _play(expert, env, key, numbers, round_, states)
            steps, scores, durations = jax.device_get(played)
            kept = running[:, None] & returns.first_episode(steps.ended.T).T
            columns = steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated, kept
            part = Trials(np.broadcast_to(numbers[:, None], kept.shape), *columns, duration=durations, score=scores)
            parts.append(jax.tree.map(operator.itemgetter(kept), part))
            running, round_, total = running & ~steps.ended.any(axis=1), round_ + 1, total + kept.sum()
            if total > MOST_STEPS:
                raise InputError(
                    f"These episodes pass the limit of {MOST_STEPS:,} steps. Ask for fewer, or lower time_limit."
                )
    trials = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
    if not np.isfinite([trials.reward, trials.score]).all():
        raise InputError("The policy took an illegal action, or the environment gave an illegal state or reward.")
    trials = dataclasses.replace(trials, spaces=(env.observation_space, env.action_space))
    if np.array_equal(trials.score, trials.reward):
        trials = dataclasses.replace(trials, score=None)
    if trials.duration is not None:
        trials = dataclasses.replace(trials, discount=np.full(len(trials.episode), env.discount))
    order = np.argsort(trials.episode, kind="stable")
    trials = jax.tree.map(lambda column: column[order], trials)
    # XLA may compute a state once as a successor and again as the next step's start, and round the two differently.
    continued = np.flatnonzero(~trials.last)
    trials.next_obs[continued] = trials.obs[continued + 1]
    return trials
