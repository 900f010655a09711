"""Exact scores of runs on finite environments, in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, distinct, float64_is_on_a_cpu, in_float64, map_exactly, map_exactly_in_turn
from jaxrl.core.draws import undrawn_fields
from jaxrl.core.mdp import MDP
from jaxrl.engine.experiment import Experiment
from jaxrl.interface.agent import Agent, policy_table
from jaxrl.interface.environment import Environment, state_observations
from jaxrl.planning import chains, horizon
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import faster_planner, policy_evaluation, value_iteration
from jaxrl.planning.solution import TOLERANCE, Solution, model_shape, model_size, plan_stacked, solve

MAX_EXACT_STATES = 10_000
MAX_EXACT_ENTRIES = 1_000_000
# An optimal policy can come out this far above the optimum, as a share of it.
_ROUNDING = 1e-7

# Only a passive agent has a bearing on the reference, so None may stand for any other.
AgentInEnvironment = tuple[Agent[Any] | None, Environment]
PolicyInEnvironment = tuple[Environment, Array]


class Reference(NamedTuple):
    """The exact answers for an agent in an environment. What the planner could not settle is NaN.

    Attributes:
        optimum: the optimal start value, unshaped. NaN too if it is infinite, since no loss is defined then.
        utilities: the exact ones that the agent is meant to learn, [state].
        reachable: the non-terminal states that its task can reach, over which its error is measured, [state].
    """

    optimum: Any
    utilities: Any
    reachable: Any


class References(NamedTuple):
    """What runs are measured against. Each is None if its environment has no model, or the agent has memory.

    Attributes:
        training: for the RMS error, in the environment that the utilities were learned in.
        optimum: for the policy loss, in the environment that scores the policy.
    """

    training: Reference | None
    optimum: Any


def is_small(env: Environment) -> bool:
    """Whether the policy loss costs too little to notice. If not, it is computed for the last policy only."""
    model = model_shape(env)
    return model.start.size <= chains.MAX_DENSE_STATES and model.instant is None


def has_exact_return(env: Environment) -> bool:
    if not env.has_mdp:
        return False
    model = model_shape(env)
    return model.start.size <= MAX_EXACT_STATES and model.successors.size <= MAX_EXACT_ENTRIES


def references(experiments: Sequence[Experiment]) -> References:
    """For experiments with equal static fields, stacked. An environment that several share is solved once."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        envs, places = distinct(list(map(environment_of, experiments)))
        size = model_size(envs[0])
        if not experiments[0].agent.is_passive:
            by_env = map_exactly(_solve_for_reference, Batch.of([(None, env) for env in envs]), len(envs), size)
            return jax.tree.map(lambda array: array[places], by_env)
        # The optimal policy that a passive agent follows came from value iteration, which is compiled already.
        optimal = plan_stacked(value_iteration, [(env, TOLERANCE) for env in envs])[places]
        pairs = Batch.of([(experiment.agent, environment_of(experiment)) for experiment in experiments])
        problems = Batch.arranged(lambda *both: both, pairs, Batch.whole(optimal))
        return map_exactly(_reference, problems, len(experiments), size)

    return _references(experiments[0], reference_in)


def references_by_run(experiments: Batch, runs: int) -> References:
    """For runs that have each drawn their own environment."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        pairs = Batch.arranged(lambda experiment: (experiment.agent, environment_of(experiment)), experiments)
        return map_exactly(_solve_for_reference, pairs, runs, model_size(environment_of(experiments.take(0).tree)))

    return _references(experiments.take(0).tree, reference_in)


def blank_reference(example: Experiment, runs: int) -> Reference | None:
    """Zeros in the form of `References.training`, for so many runs."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        shape = runs, environment_of(example).observation_space.size
        return Reference(np.zeros(runs), np.zeros(shape), np.zeros(shape, bool))

    return _references(example, reference_in).training


def _references(example: Experiment, reference_in: Callable[..., Reference]) -> References:
    if example.agent.has_memory:
        return References(None, None)
    training = reference_in(lambda experiment: experiment.env) if example.env.has_mdp else None
    scoring = training
    if example.evaluation_env is not None:
        scoring = reference_in(lambda experiment: experiment.scored_in) if example.scored_in.has_mdp else None
    return References(training, None if scoring is None else scoring.optimum)


def _solve_for_reference(pair: AgentInEnvironment) -> Reference:
    _, env = pair
    return _reference((pair, solve(env, faster_planner)))


def _reference(problem: tuple[AgentInEnvironment, Solution]) -> Reference:
    (agent, env), optimal = problem
    mdp = env.mdp()
    states = env.observation_space.size
    transitions = Backups.of(mdp, 1.0)
    utilities = jnp.where(optimal.settled, optimal.values, jnp.nan)
    if agent is not None and agent.is_passive:
        policy = policy_table(agent, None, env)
        transitions = transitions.under_policy(policy)
        utilities = policy_evaluation(mdp, policy).values[:states]
    optimum = optimal.start_value
    settled = optimal.settled
    if mdp.scores is not None:
        # At discount 1, shaping can change which policy is best if the best one never ends.
        unshaped = faster_planner(mdp.unshaped, TOLERANCE)
        optimum = mdp.start_value(unshaped.values)
        settled = unshaped.settled
    reachable = chains.reachable(transitions, mdp.start > 0)[:states] & ~optimal.terminal
    return Reference(jnp.where(settled & jnp.isfinite(optimum), optimum, jnp.nan), utilities, reachable)


def return_bounds(envs: Sequence[Environment]) -> np.ndarray:
    """For environments with equal static fields, the least and the most that a policy can expect, [environment, 2]."""
    envs, places = distinct(envs)
    if not undrawn_fields(envs[0]) and has_exact_return(envs[0]):
        return map_exactly(_return_bounds, Batch.of(envs), len(envs), model_size(envs[0]))[places]
    return np.array([env.unshaped.return_bounds for env in envs], float)[places]


def _return_bounds(env: Environment) -> Array:
    return horizon.return_bounds(env.mdp().unshaped, jnp.asarray(env.time_limit))


def rms_error(agent: Agent[Any], learned: Any, env: Environment, reference: Reference) -> Array:
    errors = jax.vmap(functools.partial(agent.utility, learned))(state_observations(env)) - reference.utilities
    # Squares overflow long before the errors do.
    scale = jnp.where(jnp.max(jnp.abs(errors), where=reference.reachable, initial=0) > 2.0**40, 2.0**80, 1)
    return scale * jnp.sqrt(jnp.mean((errors / scale) ** 2, where=reference.reachable))


def _replace_illegal_actions(mdp: MDP, policy: Array) -> tuple[Array, Array]:
    """The policy with action 0 wherever it had no available one; and those states, but for terminal ones, [state].

    Action 0 need not be available either. It then ends the episode, which matters only to a policy that is illegal.
    """
    available = mdp.available[: len(policy)]
    actions = np.arange(available.shape[1])[None]
    if policy.ndim == 1:
        is_legal = jnp.any(available & (policy[:, None] == actions), axis=1)
        replaced = jnp.where(is_legal, policy, 0)
    else:
        is_probability = (policy > 0) & (policy < jnp.inf)
        is_legal = jnp.all((policy == 0) | (available & is_probability), axis=1) & policy.any(axis=1)
        replaced = jnp.where(is_legal[:, None], policy, actions == 0)
    return replaced, ~is_legal & available.any(axis=1)


def _start_value(problem: PolicyInEnvironment) -> tuple[Array, Array]:
    """And whether the policy has an illegal action anywhere."""
    env, policy = problem
    mdp = env.mdp().unshaped
    policy, is_illegal = _replace_illegal_actions(mdp, policy)
    return mdp.start_value(policy_evaluation(mdp, policy).values), is_illegal.any()


@functools.cache
def _expected_return(may_be_long: bool) -> Callable[[PolicyInEnvironment], tuple[Array, Array]]:
    """One function for each value of the flag, so that each compiles once."""

    def expected_return(problem: PolicyInEnvironment) -> tuple[Array, Array]:
        env, policy = problem
        mdp = env.mdp().unshaped
        policy, is_illegal = _replace_illegal_actions(mdp, policy)
        return horizon.expected_return(mdp, policy, jnp.asarray(env.time_limit), may_be_long), is_illegal.any()

    return expected_return


def _reaches_an_illegal_action(problem: PolicyInEnvironment) -> Array:
    env, policy = problem
    mdp = env.mdp()
    policy, is_illegal = _replace_illegal_actions(mdp, policy)
    reached = chains.reachable(Backups.of(mdp, 1.0).under_policy(policy), mdp.start > 0)
    return jnp.any(reached[: len(policy)] & is_illegal)


class ExactScorer:
    """Scores a policy for each run of a chunk, [run, state] or [run, state, action], in that run's environment.

    A policy is illegal if an episode can reach a state in which it may take an action that is not available.
    """

    def __init__(self, envs: Batch, longest_limit: int) -> None:
        self.expected_return = _expected_return(longest_limit > horizon.LONG_LIMIT)
        self.model_size = model_size(envs.take(0).tree)
        self.one_at_a_time = float64_is_on_a_cpu() and not is_small(envs.take(0).tree)
        with in_float64(envs) as envs:
            self.envs = jax.device_put(envs)

    def losses(self, policies: Array, optimum: np.ndarray) -> np.ndarray:
        """The optimal start value less each policy's. It is infinite for one that is illegal or pays for ever."""
        problems = self._problems(policies)
        values, has_illegal = map_exactly(_start_value, problems, len(policies), self.model_size)
        losses = optimum - np.where(self._can_act_illegally(problems, has_illegal), -np.inf, values)
        # A loss further below 0 than rounding explains is left to be seen.
        is_plausible = losses > -_ROUNDING * np.maximum(np.abs(optimum), 1)
        return np.where(is_plausible, np.maximum(losses, 0), losses)

    def returns(self, policies: Array) -> np.ndarray:
        """Each policy's expected undiscounted return within the time limit, or NaN if it is illegal."""
        problems = self._problems(policies)
        returns, has_illegal = self._returns(problems, len(policies))
        return np.where(self._can_act_illegally(problems, has_illegal), np.nan, returns)

    def _returns(self, problems: Batch, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self.one_at_a_time:
            return map_exactly_in_turn(self.expected_return, problems, count)
        return map_exactly(self.expected_return, problems, count, self.model_size)

    def compile_returns(self, policies: Any, device: Any) -> None:
        """For policies of this shape and type."""
        self._returns(self._made_up_problems(policies, device), len(policies))

    def compile_losses(self, policies: Any, device: Any) -> None:
        """For policies of this shape and type."""
        map_exactly(_start_value, self._made_up_problems(policies, device), len(policies), self.model_size)

    def _made_up_problems(self, policies: Any, device: Any) -> Batch:
        return self._problems(jax.device_put(np.ones(policies.shape, policies.dtype), device))

    def _problems(self, policies: Array) -> Batch:
        return Batch.arranged(lambda env, policy: (env, policy), self.envs, Batch.whole(policies))

    def _can_act_illegally(self, problems: Batch, has_illegal: np.ndarray) -> np.ndarray:
        if not has_illegal.any():
            return has_illegal
        return map_exactly(_reaches_an_illegal_action, problems, len(has_illegal), self.model_size)
