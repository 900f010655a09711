"""Finding out whether a game has chance, or hides anything, so that its author need not declare it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import partial_eval

from jaxrl.core.batches import distinct_rows
from jaxrl.core.distributions import Categorical
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Transition
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.structs import as_arrays, is_traced, struct
from jaxrl.core.user_code import has_user_code
from jaxrl.interface.episodes import Actor, play
from jaxrl.interface.game import Game

_STEPS = 4000


def _reads_key(function: Any, *arguments: Any) -> bool:
    """Whether any result of `function(key, *arguments)` depends on the key."""
    jaxpr = jax.make_jaxpr(function)(jax.random.key(0), *arguments).jaxpr
    _, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return is_used[0]


def has_random_start(game: Game) -> bool:
    return _reads_key(game.reset)


def has_random_steps(game: Game) -> bool:
    state = jax.eval_shape(game.reset, jax.random.key(0))
    return _reads_key(game.step, state, jax.ShapeDtypeStruct((), jnp.int32))


def hides_information(game: Game) -> bool:
    if game.hides_information is not None:
        return game.hides_information
    if is_traced(game):
        raise InputError(
            f"To be used under jit or vmap, {game.class_name} must set hides_information to True or False."
        )
    return is_seen_to_hide(game)


def largest_result(game: Game) -> Any:
    """The most that random play finds still to be won from any position, or 1 if it finds nothing."""
    if not has_user_code(game) and np.isfinite(game.return_bounds).all():
        return float(max(map(abs, game.return_bounds)))
    return _largest_result(game) if is_traced(game) else _remembered_largest_result(game)


@cleared_with_programs
@functools.lru_cache(maxsize=64)
def _remembered_largest_result(game: Game) -> float:
    with jax.core.eval_context():
        return float(_largest_result(as_arrays(game)))


@jax.jit
def _largest_result(game: Game) -> Array:
    def add_later(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, has_ended = step
        result = reward + jnp.where(has_ended, 0, later)
        return result, result

    steps = _play_at_random(game)
    rewards = jax.vmap(game.reward_to, (None, 0, 0))(0, steps.extras, steps.reward)
    _, results = lax.scan(add_later, jnp.zeros_like(rewards[0]), (rewards, steps.ended), reverse=True)
    largest = jnp.abs(results).max()
    return jnp.where(largest > 0, largest, 1.0)


def require_perfect_information(game: Game, user: str) -> None:
    if hides_information(game):
        raise InputError(
            f"{user} looks ahead from the true state, and {game.class_name} hides part of that from the players. "
            "For such a game use cfr, or an agent that only observes, such as ppo."
        )


def require_no_chance(game: Game, user: str) -> None:
    if has_random_steps(game):
        raise InputError(
            f"{user} needs moves with certain results, and in {game.class_name} step() draws random numbers. "
            "td-gammon takes games with chance."
        )


@struct
class _RecordingStates:
    """Plays at random, and passes on the state in which it moved."""

    sees_state = True

    def initial_memory(self, state: None) -> None:
        return None

    def act(self, key: Array, state: None, obs: Observation) -> Decision:
        assert obs.legal is not None
        return Decision(Categorical(jnp.where(obs.legal, 1.0, 0.0)).sample(key), extras=obs.state)


@jax.jit
def _play_at_random(game: Game) -> Transition:
    _, played = play(Actor(_RecordingStates(), None, game), _key(), _STEPS)
    return played.transition


def random_steps(game: Game) -> Transition:
    """Of random play, with the state in which each move was made as its `extras`."""
    return jax.device_get(_play_at_random(as_arrays(game)))


@cleared_with_programs
@functools.lru_cache(maxsize=64)
def is_seen_to_hide(game: Game) -> bool:
    """Whether random play meets two states that look alike, in which one move has different results."""
    with jax.core.eval_context():
        steps = random_steps(game)
        firsts, groups = distinct_rows(jax.tree.leaves(steps.obs), _STEPS)
        lookalikes = jax.tree.map(lambda leaf: leaf[firsts[groups]], steps.extras)
        results = [_results(game, states, steps.action) for states in (steps.extras, lookalikes)]
    return not all(map(np.array_equal, *map(jax.tree.leaves, results)))


def _key() -> Array:
    return jax.random.key(0)


@jax.jit
def _results(game: Game, states: Any, actions: Array) -> Any:
    """What each move pays and, unless the game ends, who moves next and what they see."""

    def result(state: Any, action: Array) -> Any:
        successor, reward, terminated = game.step(_key(), state, action)
        afterwards = game.player(successor) == game.player(state), game.observe(successor)
        return reward, terminated, jax.tree.map(lambda leaf: jnp.where(terminated, 0, leaf), afterwards)

    return jax.vmap(result)(states, actions)
