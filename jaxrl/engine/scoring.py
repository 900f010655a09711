"""Exact scores of runs on finite environments, in float64.

A continuing task at discount 1 has no finite utilities, so it is scored by its gain and its bias. Those are found on
the host, and only once the utilities have proved infinite, so other tasks compile nothing for them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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
from jaxrl.planning.solution import TOLERANCE, Solution, average_problems, model_shape, model_size, plan_stacked, solve

if TYPE_CHECKING:
    from jaxrl.planning.average import Problems

MAX_EXACT_STATES = 10_000
MAX_EXACT_ENTRIES = 1_000_000
_MAX_CHEAP_STATES = 128
# An optimal policy can come out this far above the optimum, as a share of it.
_ROUNDING = 1e-7

# Only a passive agent has a bearing on the reference, so None may stand for any other.
AgentInEnvironment = tuple[Agent[Any] | None, Environment]
PolicyInEnvironment = tuple[Environment, Array]


class Optimum(NamedTuple):
    """The best that a policy can do from the start, unshaped: the start value, or if that is not finite the gain."""

    value: Any
    is_gain: Any


class Reference(NamedTuple):
    """The exact answers for an agent in an environment. What the planner could not settle is NaN.

    Attributes:
        utilities: the exact ones that the agent is meant to learn, [state].
        reachable: the non-terminal states that its task can reach, over which its error is measured, [state].
        is_bias: whether `utilities` is the bias, which an agent need learn only up to an added constant.
    """

    optimum: Optimum
    utilities: Any
    reachable: Any
    is_bias: Any


class _Planned(NamedTuple):
    """A reference in which gains and biases are still to be filled in, and the policies that they are found from."""

    reference: Reference
    policy: Any  # the one whose utilities the agent is meant to learn
    unshaped_policy: Any  # the one that earns the optimum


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


def has_cheap_return(env: Environment) -> bool:
    """Whether a policy's exact return costs about what an episode does, or less."""
    return model_shape(env).start.size <= _MAX_CHEAP_STATES


def references(experiments: Sequence[Experiment]) -> References:
    """For experiments with equal static fields, stacked. An environment that several share is solved once."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        envs, places = distinct(list(map(environment_of, experiments)))
        size = model_size(envs[0])
        if not experiments[0].agent.is_passive:
            pairs = Batch.of([(None, env) for env in envs])
            by_env = _with_gains(map_exactly(_solve_for_reference, pairs, len(envs), size), pairs)
            return jax.tree.map(lambda array: array[places], by_env)
        # The optimal policy that a passive agent follows came from value iteration, which is compiled already.
        optimal = plan_stacked(value_iteration, [(env, TOLERANCE) for env in envs])[places]
        pairs = Batch.of([(experiment.agent, environment_of(experiment)) for experiment in experiments])
        problems = Batch.arranged(lambda *both: both, pairs, Batch.whole(optimal))
        return _with_gains(map_exactly(_reference, problems, len(experiments), size), pairs)

    return _references(experiments[0], reference_in)


def references_by_run(experiments: Batch, runs: int) -> References:
    """For runs that have each drawn their own environment."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        pairs = Batch.arranged(lambda experiment: (experiment.agent, environment_of(experiment)), experiments)
        size = model_size(environment_of(experiments.take(0).tree))
        return _with_gains(map_exactly(_solve_for_reference, pairs, runs, size), pairs)

    return _references(experiments.take(0).tree, reference_in)


def blank_reference(example: Experiment, runs: int) -> Reference | None:
    """Zeros in the form of `References.training`, for so many runs."""

    def reference_in(environment_of: Callable[[Experiment], Environment]) -> Reference:
        shape = runs, environment_of(example).observation_space.size
        flags = np.zeros(runs, bool)
        return Reference(Optimum(np.zeros(runs), flags), np.zeros(shape), np.zeros(shape, bool), flags)

    return _references(example, reference_in).training


def _references(example: Experiment, reference_in: Callable[..., Reference]) -> References:
    if example.agent.has_memory:
        return References(None, None)
    training = reference_in(lambda experiment: experiment.env) if example.env.has_mdp else None
    scoring = training
    if example.evaluation_env is not None:
        scoring = reference_in(lambda experiment: experiment.scored_in) if example.scored_in.has_mdp else None
    return References(training, None if scoring is None else scoring.optimum)


def _solve_for_reference(pair: AgentInEnvironment) -> _Planned:
    _, env = pair
    return _reference((pair, solve(env, faster_planner)))


def _reference(problem: tuple[AgentInEnvironment, Solution]) -> _Planned:
    (agent, env), optimal = problem
    mdp = env.mdp()
    states = env.observation_space.size
    transitions = Backups.of(mdp, 1.0)
    utilities = jnp.where(optimal.settled, optimal.values, jnp.nan)
    policy = optimal.policy
    is_bias = optimal.settled & ~jnp.isfinite(optimal.start_value)
    if agent is not None and agent.is_passive:
        policy = policy_table(agent, None, env)
        transitions = transitions.under_policy(policy)
        values = policy_evaluation(mdp, policy).values
        utilities = values[:states]
        is_bias = ~jnp.isfinite(mdp.start_value(values))
    optimum = optimal.start_value
    unshaped_policy = optimal.policy
    settled = optimal.settled
    if mdp.scores is not None:
        # At discount 1, shaping can change which policy is best if the best one never ends.
        unshaped = faster_planner(mdp.unshaped, TOLERANCE)
        optimum = mdp.start_value(unshaped.values)
        unshaped_policy = unshaped.policy
        settled = unshaped.settled
    reachable = chains.reachable(transitions, mdp.start > 0)[:states] & ~optimal.terminal
    best = Optimum(jnp.where(settled, optimum, jnp.nan), is_gain=settled & ~jnp.isfinite(optimum))
    return _Planned(Reference(best, utilities, reachable, is_bias), policy, unshaped_policy)


def _with_gains(planned: _Planned, pairs: Batch) -> Reference:
    """The stacked references of these pairs, with the gain and the bias in place of what is not finite."""
    reference = planned.reference
    optimum, is_gain = reference.optimum
    is_continuing = is_gain | reference.is_bias
    if not is_continuing.any():
        return reference
    agent, env = pairs.take(0).tree
    envs = Batch.arranged(lambda pair: pair[1], pairs)
    # All are solved, so that what is compiled does not depend on how many are continuing.
    problems = average_problems(envs, len(optimum), unshaped=True)
    best = problems.improve(planned.unshaped_policy)
    is_shaped = model_shape(env).scores is not None
    if is_shaped:
        problems = average_problems(envs, len(optimum))
    if agent is not None and agent.is_passive:
        target = problems.evaluate(planned.policy)
    else:
        target = problems.improve(planned.policy) if is_shaped else best
    gain = np.where(best.settled, best.start_gain, np.nan)
    bias = np.where(target.settled[:, None], target.bias[:, : env.observation_space.size], np.nan)
    return reference._replace(
        optimum=Optimum(np.where(is_gain, gain, optimum), is_gain),
        utilities=np.where(reference.is_bias[:, None], bias, reference.utilities),
    )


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
    errors = errors / scale
    # Of all constants, the mean leaves the least error.
    errors -= jnp.where(reference.is_bias, jnp.mean(errors, where=reference.reachable), 0)
    return scale * jnp.sqrt(jnp.mean(errors**2, where=reference.reachable))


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


def _legal_policy(problem: PolicyInEnvironment) -> tuple[Array, Array]:
    """And whether the policy had an illegal action anywhere."""
    env, policy = problem
    policy, is_illegal = _replace_illegal_actions(env.mdp(), policy)
    return policy, is_illegal.any()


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
        self.average_problems: Problems | None = None

    def losses(self, policies: Array, optimum: Optimum) -> np.ndarray:
        """The optimal start value less each policy's, or where the optimum is a gain, that less each policy's gain.

        It is infinite for a policy that is illegal, or that pays for ever where the optimum is finite.
        """
        problems = self._problems(policies)
        values = np.full(len(policies), np.nan)
        if not optimum.is_gain.all():
            values, has_illegal = map_exactly(_start_value, problems, len(policies), self.model_size)
        if optimum.is_gain.any():
            legal_policies, has_illegal = map_exactly(_legal_policy, problems, len(policies), self.model_size)
            values = np.where(optimum.is_gain, self._gains(legal_policies), values)
        losses = optimum.value - np.where(self._can_act_illegally(problems, has_illegal), -np.inf, values)
        # A loss further below 0 than rounding explains is left to be seen.
        is_plausible = losses > -_ROUNDING * np.maximum(np.abs(optimum.value), 1)
        return np.where(is_plausible, np.maximum(losses, 0), losses)

    def _gains(self, policies: np.ndarray) -> np.ndarray:
        if self.average_problems is None:
            self.average_problems = average_problems(jax.device_get(self.envs), len(policies), unshaped=True)
        return self.average_problems.start_gain(policies)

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
