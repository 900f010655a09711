"""Training one run as a pure function."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrl.core import keys
from jaxrl.core.draws import draw
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import EPISODES, ONLINE_RETURN
from jaxrl.core.structs import as_arrays, is_traced, struct
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import loop
from jaxrl.engine.budget import STEP_REPORTS, Budget
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.loop import Carry, Setup
from jaxrl.games.contest import training_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.policy import Policy


@struct
class Trained:
    """One finished run. Its budget is divided into windows, with a report at the end of each.

    Attributes:
        returns: the mean return of the episodes that ended in each window, NaN if none did, [report].
        episodes: how many those were, [report].
        window_steps: the steps taken in each window, [report].
        diverged: whether a number became infinite or NaN, or an illegal action was taken.
        metrics: those of the agent and of the environment, by name, [report].
    """

    policy: Policy
    returns: Array
    episodes: Array
    window_steps: Array
    diverged: Array
    metrics: dict[str, Array]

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


class _Inputs(NamedTuple):
    """What a run is a function of. `learned` is the state to start from, if there is one."""

    key: Array
    agent: Agent[Any]
    env: Environment
    learned: Any


@dataclasses.dataclass(frozen=True)
class _Options:
    """What decides the compiled program.

    Attributes:
        loop_length: if given, each window is a loop of this fixed length, which `jax.grad` needs. Otherwise the
            length is traced, so that one program serves every budget.
    """

    by_episode: bool
    keep_buffers: bool
    loop_length: int | None = None


def train(
    key: Array,
    agent: Agent[Any],
    env: Environment,
    *,
    steps: Any = None,
    episodes: Any = None,
    reports: int | None = None,
    keep_buffers: bool = False,
    learned: Any = None,
) -> Trained:
    """`agent` has been prepared."""
    env = training_environment(agent, env)
    Experiment(agent, env).check()
    if learned is not None and env.is_changing:
        raise InputError(
            "start_from needs an environment that does not change, since its changes would begin again from step 0. "
            "Give the earlier run's `env`, or jaxrl.at_step(env, steps)."
        )
    options = _Options(episodes is not None, keep_buffers)
    inputs = _Inputs(key, *as_arrays((agent, env, learned)))
    # A window's length is in episodes, or else in updates.
    unit = 1 if options.by_episode else agent.collection.steps_per_update
    if is_traced((steps, episodes)):
        total = (episodes if options.by_episode else steps) // unit
        reports = reports or STEP_REPORTS
        numbers = np.arange(reports + 1)
        # This is total · number // reports, in a form that cannot overflow.
        marks = total // reports * numbers + total % reports * numbers // reports
        return _train(inputs, jnp.diff(marks).astype(jnp.int32), options)
    budget = Budget.of(steps, episodes, reports)
    budget.check(agent)
    windows = np.diff(budget.marks // unit, prepend=0).astype(np.int32)
    if is_traced((agent, env, learned)) and not options.by_episode:
        return _differentiable_train(inputs, tuple(windows.tolist()), options)
    return _train(inputs, windows, options)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _differentiable_train(inputs: _Inputs, windows: tuple[int, ...], options: _Options) -> Trained:
    """The same run. Only when it is differentiated does it switch to loops of fixed length."""
    return _train(inputs, np.array(windows, np.int32), options)


@functools.partial(_differentiable_train.defjvp, symbolic_zeros=True)
def _train_with_tangents(windows: tuple[int, ...], options: _Options, primals: Any, tangents: Any) -> Any:
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    changes = structure.flatten_up_to(tangents)
    # A derivative that nobody asked for could be infinite, and 0 times that would spoil the others.
    wanted = [index for index, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

    def run(*varied: Array) -> Trained:
        by_index = dict(enumerate(leaves)) | dict(zip(wanted, varied, strict=True))
        (inputs,) = jax.tree.unflatten(structure, by_index.values())
        return _train(inputs, np.array(windows, np.int32), dataclasses.replace(options, loop_length=max(windows)))

    return jax.jvp(run, [leaves[index] for index in wanted], [changes[index] for index in wanted])


@functools.partial(jax.jit, static_argnames="options")
def _train(inputs: _Inputs, windows: Array, options: _Options) -> Trained:
    key, agent, env, learned = inputs
    setup = Setup(agent, draw(key, env), keys.run_words(key))
    step = functools.partial(loop.step, setup)

    def advance(carry: Carry, length: Array) -> Carry:
        if options.by_episode:
            return lax.while_loop(lambda carry: carry.tally.episodes < length, step, carry)
        if options.loop_length is None:
            return lax.fori_loop(0, length, lambda _, carry: step(carry), carry)
        return lax.fori_loop(
            0, options.loop_length, lambda done, carry: lax.cond(done < length, step, lambda same: same, carry), carry
        )

    def window(state: tuple[Carry, Array], length: Array) -> tuple[tuple[Carry, Array], tuple[Any, ...]]:
        # Several environments can end more episodes than were asked for. The surplus counts towards the next window.
        before, surplus = state
        carry = advance(before, length - surplus)
        if options.by_episode:
            surplus += carry.tally.episodes - length
        curves, tally = carry.tally.report(setup.metrics)
        steps = (carry.clock.low - before.clock.low).astype(jnp.int32) * agent.collection.steps_per_update
        return (carry._replace(tally=tally), surplus), (curves, steps, loop.is_sound(carry))

    if options.loop_length is not None:
        # The backward pass then holds the steps of only one window at a time.
        window = jax.checkpoint(window, prevent_cse=False)
    first = loop.start(setup, learned), jnp.zeros((), jnp.int32)
    (carry, _), (curves, steps, is_sound) = lax.scan(window, first, windows)
    policy = Policy.of(agent, carry.learned if options.keep_buffers else without_training_parts(carry.learned), env)
    returns = curves.pop(ONLINE_RETURN.name)
    episodes = curves.pop(EPISODES.name)
    return Trained(policy, returns, episodes, steps, ~jnp.all(is_sound), curves)
