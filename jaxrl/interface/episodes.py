"""One step of an episode: observe, act, step the environment, apply the time limit and reset."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Outcome, Transition
from jaxrl.core.metrics import checked_values
from jaxrl.core.spaces import all_if_none, conformed, is_representable
from jaxrl.core.structs import as_arrays
from jaxrl.core.sums import CompensatedSum
from jaxrl.interface.environment import Environment


class Acts(Protocol):
    """The part of an agent that playing needs."""

    @property
    def sees_state(self) -> bool: ...

    def initial_memory(self, state: Any, /) -> Any: ...

    def act(self, key: Array, state: Any, obs: Observation, /) -> Array | Decision: ...


class Actor(NamedTuple):
    """An agent with what it has learned, in an environment."""

    agent: Acts
    learned: Any
    env: Environment


class Episode(NamedTuple):
    """An episode under way: the environment's state, the agent's memory, the time elapsed and the return so far."""

    state: Any
    memory: Any
    elapsed: Array
    score: CompensatedSum


class StepKeys(NamedTuple):
    act: Array
    step: Array
    reset: Array


class Played(NamedTuple):
    """What one step gave.

    Attributes:
        score: its part of the return, which is its reward without any shaping. NaN if it was illegal.
        episode_score: the return so far of the episode that it belongs to.
        duration: the time that it took, if that may be other than 1.
        metrics: the environment's.
    """

    transition: Transition
    score: Array
    episode_score: Array
    duration: Array | None
    metrics: Mapping[str, Array]


def begin(env: Environment, key: Array, memory: Any = None) -> Episode:
    return as_arrays(Episode(env.reset(key), memory, jnp.zeros((), jnp.int32), CompensatedSum.zero()))


def begin_with(actor: Actor, key: Array) -> Episode:
    """With the agent's memory as it is at the start of each episode."""
    return begin(actor.env, key, actor.agent.initial_memory(actor.learned))


def observe(env: Environment, episode: Episode) -> Observation:
    value = conformed(env.observation_space, env.observe(episode.state))
    legal = env.legal(episode.state)
    if env.computes_legal_actions:
        legal = all_if_none(legal)
    return Observation(value, legal, episode.memory)


def respond(env: Environment, key: Array, episode: Episode, decision: Decision) -> tuple[Episode, Played]:
    """One step under the time limit, with no reset. An illegal action or state makes the episode's score NaN."""
    action = jnp.asarray(decision.action)
    applied, is_legal = env.action_space.clip_and_check(action, env.legal(episode.state))
    outcome = Outcome.of(env.step(key, episode.state, applied))
    reward = jnp.asarray(outcome.reward, episode.score.total.dtype)
    terminated = jnp.asarray(outcome.terminated, bool)
    if reward.ndim or terminated.ndim:
        raise InputError(f"step() must give one reward and one flag, not shapes {reward.shape} and {terminated.shape}.")

    successor = episode._replace(
        state=cast_like(episode.state, outcome.state, "step", "reset"),
        memory=next_memory(episode.memory, decision),
        elapsed=episode.elapsed + (1 if outcome.duration is None else outcome.duration),
    )
    transition = Transition(
        obs=observe(env, episode),
        action=action,
        reward=reward,
        next_obs=observe(env, successor),
        discount=outcome.successor_weight(env.discount).astype(reward.dtype),
        terminated=terminated,
        truncated=~terminated & (successor.elapsed >= env.time_limit),
        extras=as_arrays(decision.extras),
    )
    is_legal &= is_representable(env.observation_space, env.observe(successor.state))
    score = jnp.where(is_legal, outcome.score_or_reward, jnp.nan).astype(reward.dtype)
    successor = successor._replace(score=episode.score.add(score))
    metrics = checked_values(env.metrics, outcome.metrics or {}, "step()")
    return successor, Played(transition, score, successor.score.total, outcome.duration, metrics)


def has_durations(env: Environment) -> bool:
    """Whether a step may take a time other than 1."""
    return _duration.eval_shape(env) is not None


@jax.jit
def _duration(env: Environment) -> Array | None:
    key = jax.random.key(0)
    return Outcome.of(env.step(key, begin(env, key).state, env.action_space.example)).duration


def interact(actor: Actor, episode: Episode, keys: StepKeys) -> tuple[Episode, Played]:
    """Act and step. The episode returned is a new one if that step ended the last."""
    agent, learned, env = actor
    obs = observe(env, episode)
    if agent.sees_state:
        obs = dataclasses.replace(obs, state=episode.state, time_left=env.time_limit - episode.elapsed)
    decision = Decision.of(agent.act(keys.act, learned, obs))
    successor, played = respond(env, keys.step, episode, decision)
    return optax.tree.where(played.transition.ended, begin_with(actor, keys.reset), successor), played


def play(actor: Actor, key: Array, steps: int, episode: Episode | None = None) -> tuple[Episode, Played]:
    """Act for some steps without learning, from `episode` or from a reset. What was played is [step]."""
    start_key, *step_keys = jax.random.split(key, 4)
    first = begin_with(actor, start_key) if episode is None else episode
    keys = StepKeys(*(jax.random.split(key, steps) for key in step_keys))
    return lax.scan(lambda episode, keys: interact(actor, episode, keys), first, keys)


def next_memory(memory: Any, decision: Decision) -> Any:
    """The decision's memory, after checking that it is like the memory before."""
    if memory is None and decision.memory is not None:
        raise InputError("This agent's Decision has a memory, so it must inherit from Agent and have initial_memory().")
    if memory is not None and decision.memory is None:
        raise InputError("This agent has initial_memory(), so act() and policy() must return Decision(action, memory).")
    return cast_like(memory, decision.memory, "act", "initial_memory", "memory")


def cast_like(before: Any, after: Any, method: str, origin: str, noun: str = "state") -> Any:
    """`after` in the precision of `before`. Any other change of type is a mistake in `method`, and is named."""
    old_structure: Any = jax.tree.structure(before)
    new_structure = jax.tree.structure(after)
    if old_structure != new_structure:
        raise InputError(
            f"{method}() must return a {noun} like that of {origin}(): {old_structure}, not {new_structure}."
        )

    def cast(path: Any, old: Array, new: Array) -> Array:
        became_float = jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating)
        if new.shape != old.shape or became_float:
            raise InputError(
                f"{method}() turns {noun}{jax.tree_util.keystr(path)} from {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}. Give it that type and shape in {origin}() too."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.map_with_path(cast, before, as_arrays(after))
