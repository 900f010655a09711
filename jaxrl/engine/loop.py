"""The one loop, for one run: act, step, apply the time limit, reset, update."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import keys
from jaxrl.core.errors import InputError
from jaxrl.core.protocols import Buffer, Outcome, Transition, emptied, is_buffer
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.spaces import Discrete
from jaxrl.core.user_code import has_user_code
from jaxrl.kernels.rollouts import rollout
from jaxrl.rules import returns, trees

# What a key is for.
_STEP, _COLLECTION, _INIT, _FIRST_RESET = range(4)
KeyConversion = Callable[[Array], Array]


class Setup(NamedTuple):
    """What stays fixed in a run.

    Attributes:
        run: the two words that all its keys come from.
        quota: the tally's episodes at which it pauses, or None if it never does.
    """

    agent: Any
    env: Any
    run: Array
    quota: Any = None


class Clock(NamedTuple):
    """The updates so far, as two uint32 words, which stay exact past 2³²."""

    low: Array
    high: Array

    def ticked(self) -> "Clock":
        low = self.low + 1
        return Clock(low, self.high + (low == 0))


def _compensated_sum(total: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """total + term, and what rounding dropped from it, which goes into the next sum (Kahan, 1965)."""
    added = term + lost
    later = total + added
    return later, added - (later - total)


class Episode(NamedTuple):
    """`score` is the return so far, and `lost` is what rounding has dropped from it."""

    state: Any
    age: Array
    score: Array
    lost: Array


class Played(NamedTuple):
    """A step, with what counts towards the return, and the time that it took if that may be other than 1."""

    transition: Transition
    score: Array
    duration: Array | None


class Tally(NamedTuple):
    """The episodes ended since the last report. `lost` is what rounding has dropped from `total`."""

    episodes: Array
    total: Array
    lost: Array

    @classmethod
    def empty(cls) -> "Tally":
        return cls(jnp.zeros((), jnp.int32), jnp.zeros(()), jnp.zeros(()))

    def plus(self, ended: Array, scores: Array) -> "Tally":
        total, lost = _compensated_sum(self.total, self.lost, jnp.sum(jnp.where(ended, scores, 0)))
        return Tally(self.episodes + jnp.sum(ended, dtype=jnp.int32), total, lost)

    @property
    def mean(self) -> Array:
        """NaN if no episode has ended."""
        return jnp.where(self.episodes > 0, self.total / self.episodes, jnp.nan)


class Carry(NamedTuple):
    clock: Clock
    learned: Any
    episode: Episode
    tally: Tally


def collects(agent: Any) -> tuple[int, ...]:
    return tuple(getattr(agent, "collects", ()))


def steps_per_update(agent: Any) -> int:
    return math.prod(collects(agent))


def prepared(agent: Any, env: Any) -> Any:
    return agent.prepare(env) if hasattr(agent, "prepare") else agent


def as_arrays(tree: Any) -> Any:
    """Leaves as arrays of definite type: Python's numbers are weakly typed, and would change type in the loop."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def learned_shapes(agent: Any, env: Any) -> Any:
    """Of a prepared agent's state."""
    return jax.eval_shape(lambda agent, env: as_arrays(agent.init(jax.random.key(0), env)), agent, env)


def start(setup: Setup) -> Carry:
    return start_with(_key_conversion(setup), setup)


def step(setup: Setup, carry: Carry) -> Carry:
    """Collect one update's experience and learn from it."""
    return step_with(_key_conversion(setup), setup, carry)


def _key_conversion(setup: Setup) -> KeyConversion:
    """Our keys are the cheaper, but some code takes only JAX's default ones, as `jax.random.poisson` does."""
    if not has_user_code((setup.agent, setup.env)):
        return keys.unchanged
    leaves, structure = jax.tree.flatten(setup._replace(quota=None))
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    return keys.unchanged if _takes_our_keys(structure, shapes) else keys.as_threefry


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _takes_our_keys(structure: Any, shapes: tuple[Any, ...]) -> bool:
    def first_step(setup: Setup) -> Carry:
        return step_with(keys.unchanged, setup, start_with(keys.unchanged, setup))

    try:
        jax.eval_shape(first_step, jax.tree.unflatten(structure, shapes))
    except Exception:  # A fault that has nothing to do with keys recurs with the other kind, and is reported then.
        return False
    return True


def start_with(convert: KeyConversion, setup: Setup) -> Carry:
    agent, env, run, _ = setup
    if shape := collects(agent):
        reset_keys = convert(keys.key_at(run, 0, 0, _FIRST_RESET, np.arange(shape[1])))
        episode = jax.vmap(functools.partial(begin, env))(reset_keys)
    else:
        episode = begin(env, convert(keys.key_at(run, 0, 0, _FIRST_RESET)))
    learned = agent.init(convert(keys.key_at(run, 0, 0, _INIT)), env)
    zero = jnp.zeros((), jnp.uint32)
    return as_arrays(Carry(Clock(zero, zero), learned, episode, Tally.empty()))


def step_with(convert: KeyConversion, setup: Setup, carry: Carry) -> Carry:
    agent, env, run, quota = setup
    # These four are siblings, so between them they need one block of random words.
    *step_keys, update_key = (convert(keys.key_at(run, *carry.clock, _STEP, index)) for index in range(4))
    if getattr(agent, "offline", False):
        learned = _like(carry.learned, agent.update(update_key, carry.learned, None), "update", "init")
        return carry._replace(clock=carry.clock.ticked(), learned=learned)
    if hasattr(agent, "trial"):
        episode, (transition, scores) = carry.episode, _trials(convert, agent, env, carry.learned, step_keys[0])
    elif shape := collects(agent):
        actor = agent, env, carry.learned, run, carry.clock
        episode, (transition, scores) = rollout(functools.partial(_collect, convert), actor, carry.episode, shape[0])
    else:
        episode, (transition, scores) = _interact(agent, env, carry.learned, carry.episode, step_keys)
    counted = transition.ended & (returns.first_episode(transition.ended) if hasattr(agent, "trial") else True)
    counted = agent.counted(carry.learned, counted) if hasattr(agent, "counted") else counted
    learned = _like(carry.learned, agent.update(update_key, carry.learned, transition), "update", "init")
    after = Carry(carry.clock.ticked(), learned, episode, carry.tally.plus(counted, scores))
    if quota is None:
        return after
    # A paused run makes the same update again and again, so its bulk needs no undoing.
    active = carry.tally.episodes < quota
    return jax.tree.map(
        lambda new, old: new if is_buffer(new) else jnp.where(active, new, old), after, carry, is_leaf=is_buffer
    )


def _collect(
    convert: KeyConversion, actor: tuple[Any, ...], episode: Episode, place: Array
) -> tuple[Episode, tuple[Transition, Array]]:
    agent, env, learned, run, clock = actor
    step_keys = [keys.key_at(run, clock.low, clock.high, _COLLECTION, 4 * place + index) for index in range(3)]
    return _interact(agent, env, learned, episode, list(map(convert, step_keys)))


def _trials(convert: KeyConversion, agent: Any, env: Any, learned: Any, act_key: Array) -> tuple[Transition, Array]:
    """An episode from its start in each environment, cut short at the last step. Results are [step, environment]."""
    steps, environments = collects(agent)

    def play(index: Array, act_key: Array) -> tuple[Transition, Array]:
        own, luck = agent.trial(learned, index)
        start_key, *others = jax.random.split(convert(luck), 3)
        many = [jax.random.split(key, steps) for key in (act_key, *others)]
        interact: Any = functools.partial(_interact, agent, env, own)
        played: Any = lax.scan(interact, begin(env, start_key), many)[1]
        transition, scores = played
        return transition._replace(truncated=transition.truncated.at[-1].set(~transition.terminated[-1])), scores

    return jax.vmap(play, out_axes=1)(jnp.arange(environments), jax.random.split(act_key, environments))


def play(
    agent: Any, env: Any, learned: Any, key: Array, steps: int, episode: Episode | None = None
) -> tuple[Episode, Played]:
    """Act for some steps without learning, from `episode` or from a reset. What was played is [step]."""

    def advance(episode: Episode, step_keys: list[Array]) -> tuple[Episode, Played]:
        following, played, _ = _act_and_reset(agent, env, learned, episode, step_keys)
        return following, played

    start_key, *others = jax.random.split(key, 4)
    first = begin(env, start_key) if episode is None else episode
    return lax.scan(advance, first, [jax.random.split(key, steps) for key in others])  # type: ignore[arg-type]


def is_sound(carry: Carry) -> Array:
    """False once a number has overflowed or become NaN, or the agent has met an illegal action or state."""
    floats = [leaf for leaf in jax.tree.leaves(emptied(carry, (Buffer,))) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.all(jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in floats]))


def begin(env: Any, key: Array) -> Episode:
    return as_arrays(Episode(env.reset(key), jnp.zeros((), jnp.int32), jnp.zeros(()), jnp.zeros(())))


def _interact(
    agent: Any, env: Any, learned: Any, episode: Episode, step_keys: list[Array]
) -> tuple[Episode, tuple[Transition, Array]]:
    following, played, score = _act_and_reset(agent, env, learned, episode, step_keys)
    return following, (played.transition, score)


def _act_and_reset(
    agent: Any, env: Any, learned: Any, episode: Episode, step_keys: list[Array]
) -> tuple[Episode, Played, Array]:
    """The episode to go on with, the step, and the return so far of the episode that it was taken in."""
    act_key, step_key, reset_key = step_keys
    action = jnp.asarray(agent.act(act_key, learned, env.observe(episode.state)))
    later, played = respond(env, step_key, episode, action)
    return trees.where(played.transition.ended, begin(env, reset_key), later), played, later.score


def respond(env: Any, key: Array, episode: Episode, action: Array) -> tuple[Episode, Played]:
    """One step under the time limit, with no reset. An illegal action or state makes the episode's score NaN."""
    obs = env.observe(episode.state)
    applied, legal = env.action_space.clip_and_check(action, obs)
    outcome = Outcome.of(env.step(key, episode.state, applied))
    state = _like(episode.state, outcome.state, "step", "reset")
    reward, terminated = (
        jnp.asarray(outcome.reward, episode.score.dtype),
        jnp.asarray(outcome.terminated, bool),
    )
    if reward.ndim or terminated.ndim:
        raise InputError(f"step() must give one reward and one flag, not shapes {reward.shape} and {terminated.shape}.")
    age = episode.age + (1 if outcome.duration is None else outcome.duration)
    next_obs = env.observe(state)
    if isinstance(env.observation_space, Discrete):
        legal &= jnp.all((next_obs >= 0) & (next_obs < env.observation_space.size))
    scored = jnp.where(legal, outcome.scored, jnp.nan).astype(reward.dtype)
    transition = Transition(
        obs=obs,
        action=action,
        reward=reward,
        next_obs=next_obs,
        discount=outcome.weight(env.discount).astype(reward.dtype),
        terminated=terminated,
        truncated=~terminated & (age >= env.time_limit),
    )
    later = Episode(state, age, *_compensated_sum(episode.score, episode.lost, scored))
    return later, Played(transition, scored, outcome.duration)


def _like(before: Any, after: Any, method: str, origin: str) -> Any:
    """`after` in the precision of `before`. Any other change of type is the author's mistake."""
    structures: Any = jax.tree.structure(before), jax.tree.structure(after)
    if structures[0] != structures[1]:
        raise InputError(
            f"{method}() must return a state like that of {origin}(): {structures[0]}, not {structures[1]}."
        )

    def cast(path: Any, old: Array, new: Array) -> Array:
        if new.shape != old.shape or jnp.issubdtype(new.dtype, jnp.floating) > jnp.issubdtype(old.dtype, jnp.floating):
            raise InputError(
                f"{method}() turns state{jax.tree_util.keystr(path)} from {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}. Give it that type and shape in {origin}() too."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.map_with_path(cast, before, as_arrays(after))
