"""Recording episodes of a policy."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.agents.fixed_policy import FixedPolicy, as_fixed_policy
from jaxrl.agents.random import UniformPolicy
from jaxrl.core import fields
from jaxrl.core.draws import require_drawn
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.structs import as_arrays, struct
from jaxrl.core.trials import Trials
from jaxrl.core.user_code import has_user_code
from jaxrl.engine import identity
from jaxrl.interface.agent import sample_decision
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import Actor, Episode, Played, play
from jaxrl.rules import returns

MAX_STEPS = 50_000_000
_STEPS_AT_ONCE = 128
_EPISODES_AT_ONCE = 256


@struct
class Expert:
    """Follows a policy, but with probability `noise` takes an action of `uniform`, which is None if noise is 0."""

    policy: FixedPolicy
    uniform: UniformPolicy | None
    noise: float = fields.real(0.0, "The probability of a random action.", 0, 1)

    sees_state = False

    def initial_memory(self, state: None) -> Any:
        return self.policy.initial_memory()

    def act(self, key: Array, state: None, obs: Observation) -> Decision:
        policy_key, noise_key, uniform_key = jax.random.split(key, 3)
        decision = sample_decision(self.policy(None, obs), policy_key)
        if self.uniform is None:
            return decision
        is_random = jax.random.bernoulli(noise_key, self.noise)
        action = jnp.where(is_random, self.uniform(obs).sample(uniform_key), decision.action)
        return dataclasses.replace(decision, action=action)


@jax.jit
def _play_segment(actor: Actor, key: Array, numbers: Array, segment: int, episodes: Any) -> tuple[Episode, Played]:
    """The next steps of the episodes with these numbers, [episode, step]. `episodes` is None in the first segment."""

    def of_episode(number: Array, episode: Episode | None) -> tuple[Episode, Played]:
        segment_key = jax.random.fold_in(jax.random.fold_in(key, number), segment)
        episode, played = play(actor, segment_key, _STEPS_AT_ONCE, episode)
        applied, _ = jax.vmap(actor.env.action_space.clip_and_check)(played.transition.action, None)
        return episode, played._replace(transition=played.transition._replace(action=applied))

    return jax.vmap(of_episode)(numbers, episodes)


def _segments(actor: Actor, key: Array, episodes: int) -> Iterator[Trials]:
    """The steps of all the episodes, some at a time. Those of one episode come in order."""
    for first in range(0, episodes, _EPISODES_AT_ONCE):
        numbers = np.arange(first, first + _EPISODES_AT_ONCE)
        is_running = numbers < episodes
        under_way = None
        segment = 0
        while is_running.any():
            under_way, played = _play_segment(actor, key, numbers, segment, under_way)
            played = jax.device_get(played)
            steps = played.transition
            is_kept = is_running[:, None] & returns.first_episode(steps.ended.T).T
            all_steps = Trials(
                episode=np.broadcast_to(numbers[:, None], is_kept.shape),
                obs=steps.obs.value,
                action=steps.action,
                reward=steps.reward,
                next_obs=steps.next_obs.value,
                terminated=steps.terminated,
                complete=is_kept,
                duration=played.duration,
                score=played.score,
            )
            yield jax.tree.map(operator.itemgetter(is_kept), all_steps)
            is_running = is_running & ~steps.ended.any(axis=1)
            segment += 1


def record(key: Array, env: Environment, policy: Any, episodes: int, noise: float) -> Trials:
    """An episode depends only on the key and on its number, so more episodes begin with the same ones."""
    require_drawn(env)
    expert = Expert(as_fixed_policy(policy, env), UniformPolicy(env.action_space) if noise else None, noise)
    actor = as_arrays(Actor(expert, None, env))
    identity.of_environment(actor.env)
    if has_user_code(expert):
        example = env.example_transition(memory=expert.initial_memory(None)).obs
        identity.of_function(Expert.act, actor.agent, key, None, example)
    segments = []
    total = 0
    for segment in _segments(actor, key, episodes):
        segments.append(segment)
        total += len(segment.episode)
        if total > MAX_STEPS:
            raise InputError(
                f"These episodes pass the limit of {MAX_STEPS:,} steps. Ask for fewer, or lower time_limit."
            )
    trials = jax.tree.map(lambda *columns: np.concatenate(columns), *segments)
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
    for obs, next_obs in zip(jax.tree.leaves(trials.obs), jax.tree.leaves(trials.next_obs), strict=True):
        next_obs[continued] = obs[continued + 1]
    return trials
