"""Starting and reporting on one chunk: a batch of runs that share a compiled program and fit the device together."""

import functools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import EVALUATION_RETURN, EXPLOITABILITY, RMS_ERROR
from jaxrl.engine import loop, scoring
from jaxrl.engine.evaluation import evaluator
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.loop import Carry, Setup
from jaxrl.engine.scoring import Reference
from jaxrl.engine.tally import Tally
from jaxrl.games.contest import Versus
from jaxrl.games.exact_scores import return_and_exploitability
from jaxrl.interface.agent import policy_table
from jaxrl.interface.environment import state_observations

# A quota that no run meets.
NO_QUOTA = np.int32(2**31 - 1)


class Report(NamedTuple):
    """What there is to say about each run at a report, and the tally with which it goes on."""

    curves: dict[str, Array]
    is_sound: Array
    policy: Array | None
    tally: Tally


def run_words(seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The words of each seed's training, which are those of `jax.random.key(seed)`, and of its evaluation."""
    return np.stack([np.zeros_like(seeds), seeds], axis=1), np.stack([~np.zeros_like(seeds), seeds], axis=1)


def report_words(evaluation_words: np.ndarray, report: int) -> np.ndarray:
    """Each report plays episodes of its own, so that their luck averages out along a curve."""
    return evaluation_words - np.array([1 + report, 0], np.uint32)


@jax.jit
def draw_environments(experiments: Batch, words: Array) -> Batch:
    """With each run's own draws."""

    def for_run(experiment: Experiment, words: Array) -> Experiment:
        return experiment.for_run(jax.random.wrap_key_data(words, impl="threefry2x32"))

    return Batch.whole(experiments.map(for_run, words))


def training_setups(experiments: Batch, words: Any, quota: Any) -> Batch:
    """`words` and `quota` are [run, ...]."""

    def setup(experiment: Experiment, rest: tuple[Any, Any]) -> Setup:
        return Setup(experiment.agent, experiment.env, *rest)

    return Batch.arranged(setup, experiments, Batch.whole((words, quota)))


def evaluation_setups(experiments: Batch, learned: Any, environments: int, words: Any, quota: np.ndarray) -> Batch:
    """The setups that play what was `learned`. Each run's `quota` of episodes is a multiple of `environments`."""

    def setup(experiment: Experiment, rest: tuple[Any, Any, Any, Any]) -> Setup:
        learned, words, quota, episodes_each = rest
        agent = evaluator(experiment.agent, learned, environments, episodes_each)
        return Setup(agent, experiment.scored_in, words, quota)

    return Batch.arranged(setup, experiments, Batch.whole((learned, words, quota, quota // np.int32(environments))))


@jax.jit
def start(setups: Batch, learned: Any = None) -> Carry:
    """With `learned`, [run, ...], training goes on from those states."""
    return setups.map(loop.start, learned)


@functools.partial(jax.jit, static_argnames="with_policy")
def report(
    experiments: Batch, carry: Carry, reference: Reference | None, watched: dict[str, int], with_policy: bool
) -> Report:
    """`watched` gives the state for each curve of a utility estimate."""

    def of_run(experiment: Experiment, carry: Carry, reference: Reference | None) -> Report:
        agent, env, _ = experiment
        curves, tally = carry.tally.report(experiment.metrics)
        if reference is not None and agent.estimates_utility:
            curves[RMS_ERROR.name] = scoring.rms_error(agent, carry.learned, env, reference)
        for name, state in watched.items():
            obs = jax.tree.map(lambda leaf, state=state: leaf[state], state_observations(env))
            curves[name] = agent.utility(carry.learned, obs)
        if experiment.has_game_tree:
            scores = return_and_exploitability(agent, carry.learned, cast(Versus, experiment.scored_in))
            curves[EVALUATION_RETURN.name], curves[EXPLOITABILITY.name] = scores
        policy = _policy(experiment, carry.learned) if with_policy else None
        return Report(curves, loop.is_sound(carry), policy, tally)

    return experiments.map(of_run, carry, reference)


@jax.jit
def policies(experiments: Batch, learned: Any) -> Array:
    """Each run's policy in the environment that scores it: [run, state] or [run, state, action]."""
    return experiments.map(_policy, learned)


def _policy(experiment: Experiment, learned: Any) -> Array:
    env = experiment.scored_in
    table = policy_table(experiment.agent, learned, env)
    is_actions = table.ndim == 1 and np.issubdtype(table.dtype, np.integer)
    if not (is_actions or table.shape == (env.observation_space.size, env.action_space.size)):
        raise InputError(
            f"policy() must give one integer, or a distribution over {env.action_space.size} actions, "
            f"not {table.dtype} of shape {table.shape[1:]}."
        )
    return table
