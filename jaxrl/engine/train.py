"""Training one run as a pure function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core import keys
from jaxrl.core.protocols import emptied
from jaxrl.core.structs import is_traced, struct
from jaxrl.engine import loop
from jaxrl.engine.budget import STEP_REPORTS, Budget
from jaxrl.engine.loop import Carry, Setup, Tally
from jaxrl.engine.policy import Policy


@struct
class Trained:
    """One finished run.

    Attributes:
        returns: the mean return of the episodes that ended before each report, NaN if none did, [report].
        episodes: how many those were, [report].
        window_steps: the steps taken before each report, since the last one, [report].
        diverged: whether a number became infinite or NaN, or an illegal action was taken.
    """

    policy: Policy
    returns: Array
    episodes: Array
    window_steps: Array
    diverged: Array

    @property
    def state(self) -> Any:
        """What the agent learned."""
        return self.policy.learned

    @property
    def steps(self) -> Any:
        """The steps taken: exact at any size, unless read under `jit`."""
        if is_traced(self.window_steps):
            return jnp.sum(self.window_steps, axis=-1)
        return np.sum(np.asarray(self.window_steps), axis=-1, dtype=np.int64)


def train(
    key: Array, agent: Any, env: Any, steps: Any, episodes: Any, reports: int | None, keep_buffers: bool
) -> Trained:
    """`agent` has been prepared."""
    per_update = loop.steps_per_update(agent) if episodes is None else 1
    if is_traced((steps, episodes)):
        total, reports = (steps if episodes is None else episodes) // per_update, reports or STEP_REPORTS
        marks = np.arange(reports + 1)
        windows = jnp.diff(total // reports * marks + total % reports * marks // reports)
    else:
        budget = Budget.of(steps, episodes, reports)
        budget.check(agent)
        windows = jnp.asarray(np.diff(budget.marks // per_update, prepend=0))
    agent, env = loop.as_arrays((agent, env))
    return _train(key, agent, env, windows.astype(jnp.int32), episodes is not None, keep_buffers)


@functools.partial(jax.jit, static_argnames=("by_episode", "keep_buffers"))
def _train(key: Array, agent: Any, env: Any, windows: Array, by_episode: bool, keep_buffers: bool) -> Trained:
    setup = Setup(agent, env, keys.run_words(key))
    step = functools.partial(loop.step, setup)

    def window(state: tuple[Carry, Array], length: Array) -> tuple[tuple[Carry, Array], tuple[Array, ...]]:
        before, surplus = state
        if by_episode:
            # Several environments can end more episodes than were asked for.
            carry = lax.while_loop(lambda carry: carry.tally.episodes + surplus < length, step, before)
            surplus += carry.tally.episodes - length
        else:
            carry = lax.fori_loop(0, length, lambda _, carry: step(carry), before)
        taken = (carry.clock.low - before.clock.low).astype(jnp.int32) * loop.steps_per_update(agent)
        report = carry.tally.mean, carry.tally.episodes, taken, loop.is_sound(carry)
        return (carry._replace(tally=Tally.empty()), surplus), report

    first = loop.start(setup), jnp.zeros((), jnp.int32)
    (carry, _), (returns, ended, taken, sound) = lax.scan(window, first, windows)
    policy = Policy(
        agent, carry.learned if keep_buffers else emptied(carry.learned), env.observation_space, env.action_space
    )
    return Trained(policy, returns, ended, taken, ~jnp.all(sound))
