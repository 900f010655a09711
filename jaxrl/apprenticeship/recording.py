"""Recording episodes of a policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents import given
from jaxrl.agents.given import GivenPolicy
from jaxrl.agents.random import Uniform
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Transition
from jaxrl.core.structs import struct
from jaxrl.core.trials import Trials
from jaxrl.engine import loop
from jaxrl.rules import returns

MOST_STEPS = 50_000_000
_STEPS_AT_ONCE, _EPISODES_AT_ONCE = 128, 256


@struct
class Expert:
    """Follows a policy, but with probability `noise` takes a uniformly random action."""

    policy: GivenPolicy
    blunder: Uniform | None
    noise: float = fields.real(0.0, "The probability of a random action.", 0, 1)

    def act(self, key: Array, state: None, obs: Array) -> Array:
        policy_key, noise_key, blunder_key = jax.random.split(key, 3)
        action = self.policy(None, obs).sample(policy_key)
        if self.blunder is None:
            return action
        return jnp.where(jax.random.bernoulli(noise_key, self.noise), self.blunder(obs).sample(blunder_key), action)


@jax.jit
def _play(expert: Expert, env: Any, key: Array, numbers: Array, round_: int, episodes: Any) -> tuple[Any, Transition]:
    def one(number: Array, episode: Any) -> tuple[Any, Transition]:
        own = jax.random.fold_in(jax.random.fold_in(key, number), round_)
        last, steps = loop.play(expert, env, None, own, _STEPS_AT_ONCE, episode)
        applied, legal = jax.vmap(env.action_space.admit)(steps.action, steps.obs)
        return last, steps._replace(action=applied, reward=jnp.where(legal, steps.reward, jnp.nan))

    return jax.vmap(one)(numbers, episodes)


def record(key: Array, env: Any, policy: Any, episodes: int, noise: float) -> Trials:
    """An episode depends only on the key and on its number, so more episodes begin with the same ones."""
    expert = Expert(given.fitted(policy, env), Uniform(env.action_space) if noise else None, noise)
    expert, env = loop.as_arrays((expert, env))
    parts, total = [], 0
    for first in range(0, episodes, _EPISODES_AT_ONCE):
        numbers = np.arange(first, first + _EPISODES_AT_ONCE)
        running, states, round_ = numbers < episodes, None, 0
        while running.any():
            states, steps = _play(expert, env, key, numbers, round_, states)
            steps = jax.device_get(steps)
            kept = running[:, None] & returns.first_episode(steps.ended.T).T
            columns = steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated, kept
            parts.append(Trials(numbers[np.nonzero(kept)[0]], *(column[kept] for column in columns)))
            running, round_, total = running & ~steps.ended.any(axis=1), round_ + 1, total + kept.sum()
            if total > MOST_STEPS:
                raise InputError(
                    f"These episodes pass the limit of {MOST_STEPS:,} steps. Ask for fewer, or lower time_limit."
                )
    trials = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
    if np.isnan(trials.reward).any():
        raise InputError("The policy took an illegal action, or the environment paid NaN.")
    order = np.argsort(trials.episode, kind="stable")
    trials = jax.tree.map(lambda column: column[order], trials)
    # XLA may compute a state once as a successor and again as the next step's start, and round the two differently.
    continued = np.flatnonzero(~trials.last)
    trials.next_obs[continued] = trials.obs[continued + 1]
    return trials
