"""The one loop, for one run: collect experience, learn from it, and add it to the tally."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import keys
from jaxrl.core.changes import Values
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Update
from jaxrl.core.metrics import Metric, checked_values
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.structs import as_arrays, shapes_of
from jaxrl.core.training_only import without_buffers, without_training_parts
from jaxrl.core.user_code import has_user_code
from jaxrl.engine.tally import Tally
from jaxrl.games.contest import facing
from jaxrl.interface.agent import Agent
from jaxrl.interface.changing import Changing, at_start, drifting, example_of
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import Actor, Episode, cast_like
from jaxrl.interface.update_keys import Clock, KeyConversion, UpdateKeys


class Setup(NamedTuple):
    """What stays fixed in a run.

    Attributes:
        run: the two words that all its keys come from.
        quota: the episodes in its tally at which it pauses, or None if it never does.
    """

    agent: Agent[Any]
    env: Environment
    run: Array
    quota: Any = None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return *self.agent.metrics, *self.env.metrics


class Carry(NamedTuple):
    """What changes in a run.

    Attributes:
        episode: it has an axis over the environments of a rollout, and is None if none goes on.
        drifted: the present value of each field of the environment that drifts.
    """

    clock: Clock
    learned: Any
    episode: Episode | None
    tally: Tally
    drifted: Values


def start(setup: Setup, learned: Any = None) -> Carry:
    """Before the first step. With `learned`, training goes on from that state."""
    return start_with(_key_conversion(setup), setup, learned)


def step(setup: Setup, carry: Carry) -> Carry:
    """Collect one update's experience and learn from it."""
    return step_with(_key_conversion(setup), setup, carry)


def start_with(convert: KeyConversion, setup: Setup, learned: Any = None) -> Carry:
    agent, _, run, _ = setup
    env = at_start(setup.env)
    zero = jnp.zeros((), jnp.uint32)
    first_keys = UpdateKeys(run, Clock(zero, zero), convert)
    fresh = as_arrays(agent.init(first_keys.init(), env))
    learned = fresh if learned is None else _resumed(agent, learned, fresh)
    episode = agent.collection.start(Actor(agent, learned, facing(env, agent, learned)), first_keys)
    return Carry(first_keys.clock, learned, episode, Tally.empty(setup.metrics), as_arrays(drifting(setup.env)))


def step_with(convert: KeyConversion, setup: Setup, carry: Carry) -> Carry:
    agent, _, run, _ = setup
    update_keys = UpdateKeys(run, carry.clock, convert)
    env, drifted = _in_force(setup, carry, update_keys)
    actor = Actor(agent, carry.learned, facing(env, agent, carry.learned))
    episode, played = agent.collection.collect(actor, carry.episode, update_keys)

    experience: Any = None if played is None else played.transition
    update = Update.of(agent.update(update_keys.update(), carry.learned, experience))
    learned = cast_like(carry.learned, update.state, "update", "init")

    tally = carry.tally.add_metrics(agent.metrics, checked_values(agent.metrics, update.metrics, "update()"))
    if played is not None:
        ended = agent.collection.counted_episodes(carry.learned, played.transition.ended)
        tally = tally.add_episodes(played.episode_score, ended).add_metrics(env.metrics, played.metrics)

    return Carry(carry.clock.tick(), learned, episode, tally, drifted)


def _in_force(setup: Setup, carry: Carry, update_keys: UpdateKeys) -> tuple[Environment, Values]:
    """The environment of this update, and what will have drifted by the next."""
    env = setup.env
    if not isinstance(env, Changing):
        return env, carry.drifted
    steps_per_update = setup.agent.collection.steps_per_update
    values = env.values_after(carry.clock.steps(steps_per_update), carry.drifted)
    return env.frozen(values), env.drift(update_keys.drift(), values, steps_per_update)


def has_met_quota(setup: Setup, carry: Carry) -> Array:
    return carry.tally.episodes >= setup.quota


def is_sound(carry: Carry) -> Array:
    """False once a number has overflowed or become NaN, or the agent has met an illegal action or state."""
    leaves = jax.tree.leaves((without_buffers(carry.learned), carry.episode, carry.tally.returns, carry.drifted))
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.all(jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in floats]))


def learned_shapes(agent: Agent[Any], env: Environment) -> Any:
    """Of a prepared agent's state."""
    return jax.eval_shape(lambda agent, env: as_arrays(agent.init(jax.random.key(0), example_of(env))), agent, env)


def _resumed(agent: Agent[Any], learned: Any, fresh: Any) -> Any:
    try:
        resumed = agent.resume(as_arrays(learned), fresh)
    except (AttributeError, TypeError, ValueError):
        # The likely cause is another agent's state, which deserves a plainer message.
        _require_same_form(agent, without_training_parts(learned), without_training_parts(fresh))
        raise
    _require_same_form(agent, resumed, fresh)
    return cast_like(fresh, resumed, "resume", "init")


def _require_same_form(agent: Agent[Any], given: Any, fresh: Any) -> None:
    given_leaves, given_structure = jax.tree.flatten(given)
    fresh_leaves, fresh_structure = jax.tree.flatten(fresh)
    given_shapes = list(map(jnp.shape, given_leaves))
    fresh_shapes = list(map(jnp.shape, fresh_leaves))
    if given_shapes != fresh_shapes or given_structure != fresh_structure:  # type: ignore[operator]
        detail = f"Its arrays have shapes {given_shapes}, not {fresh_shapes}. " if given_shapes != fresh_shapes else ""
        raise InputError(
            f"start_from is not a state of this {agent.class_name} in this environment. {detail}"
            "The agent's class, its static fields and the spaces must be as they were. So must the optimiser, "
            "if its moments were kept."
        )


def _key_conversion(setup: Setup) -> KeyConversion:
    """Our keys are the cheaper, but some code takes only JAX's default ones, as `jax.random.poisson` does."""
    if not has_user_code((setup.agent, setup.env)):
        return keys.unchanged
    shapes, structure = jax.tree.flatten(shapes_of(setup._replace(quota=None)))
    return keys.unchanged if _takes_our_keys(structure, tuple(shapes)) else keys.as_threefry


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
