"""Finding the one deterministic policy that does best in several models.

A small problem is solved by trying every policy, and a larger one by hill climbing. A policy is an array of actions,
[state], and a change gives one state another action.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, map_exactly
from jaxrl.core.errors import InputError
from jaxrl.interface.environment import Environment
from jaxrl.planning import chains, solution
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import policy_evaluation, value_iteration

# Every policy is tried if policies × models is at most this.
MAX_EVALUATIONS = 2_000_000
# Limits on models × states: the most that is accepted, and the most at which evaluating a policy counts as cheap.
MAX_STATES_IN_ALL = 1_000_000
_CHEAP_STATES_IN_ALL = 1000
# About this many models' optimal policies are compared, and climbs start from the best few of them.
_STARTS_COMPARED = 16
_STARTS_CLIMBED = 3
# The most promising changes are tried alone. The best of them are then tried in pairs, and 1, 2, 4, … at a time.
_CHANGES_TRIED = 64
_CHANGES_PAIRED = 16
_DOUBLINGS = 9
# Scores closer than this are tied.
_TIE = 1e-12
# Replaces an infinite utility where utilities are subtracted.
_LARGE_UTILITY = 1e9

# From start values, [..., model], to one score, [...].
Criterion = Callable[[np.ndarray], np.ndarray]
# A JAX function of an (environment, policy) pair.
Measure = Callable[[tuple[Any, Array]], Any]


class HillClimbing:
    """Maximises `criterion` over policies. If `is_exhaustive`, the maximum is global."""

    def __init__(self, envs: Sequence[Environment], criterion: Criterion) -> None:
        self.envs = envs
        self.batch = Batch.of(envs)
        self.criterion = criterion
        self.model_size = solution.model_size(envs[0])
        states = envs[0].observation_space.size
        if len(envs) * states > MAX_STATES_IN_ALL:
            raise InputError(f"Models × states may be {MAX_STATES_IN_ALL:,}, not {len(envs):,} × {states:,}.")
        available_by_model = map_exactly(_available, self.batch, len(envs), self.model_size)
        # The actions that every model allows, [state, action].
        self.available = available_by_model.all(axis=0)[:states]
        # A policy needs an entry even for a state with no action, so that has action 0.
        self.actions_by_state = [np.flatnonzero(row) if row.any() else np.zeros(1, int) for row in self.available]
        self.is_exhaustive = (
            states <= chains.MAX_DENSE_STATES
            and math.prod(map(len, self.actions_by_state)) * len(envs) <= MAX_EVALUATIONS
        )

    def best(self) -> tuple[float, np.ndarray]:
        """The best score found, and the policy that has it."""
        if self.is_exhaustive:
            policies = self._all_policies()
        else:
            visited: set[bytes] = set()
            policies = np.stack([self._climb(start, visited) for start in self._starting_policies()])
        scores = self._scores(policies)
        # The start value says nothing of states that the policy never reaches. So ties go to the policy with the
        # best mean value over all states.
        tied = policies[scores >= scores.max() - _TIE]
        policy = tied[np.argmax(self._scores(tied, _mean_value))]
        return float(scores.max()), policy.astype(np.int32)

    def _all_policies(self) -> np.ndarray:
        """[policy, state]"""
        grids = np.meshgrid(*self.actions_by_state, indexing="ij")
        return np.stack(grids, axis=-1).reshape(-1, len(self.actions_by_state))

    def _measure_in_each_model(self, measure: Measure, policies: np.ndarray) -> Any:
        """`measure` of each of the policies in each model, [policy · model, ...]."""
        policy_numbers, model_numbers = np.indices((len(policies), len(self.envs))).reshape(2, -1)
        pairs = Batch.whole((model_numbers, policies.astype(np.int32)[policy_numbers]))
        problems = Batch.arranged(lambda models, pair: (models, pair), Batch.shared(self.batch), pairs)
        return map_exactly(_by_model_number(measure), problems, len(model_numbers), self.model_size)

    def _scores(self, policies: np.ndarray, measure: Measure = solution.start_value) -> np.ndarray:
        """The criterion for each policy, [policy]. An undefined score counts as the worst."""
        values = self._measure_in_each_model(measure, policies).reshape(len(policies), -1)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.criterion(values), nan=-np.inf, posinf=np.inf, neginf=-np.inf)

    def _starting_policies(self) -> np.ndarray:
        """The best of the policies that are optimal in a single model, from evenly spaced models."""
        stride = math.ceil(len(self.envs) / _STARTS_COMPARED)
        sample = [*self.envs[::stride], self.envs[-1]]
        optimal = solution.plan_stacked(value_iteration, [(env, solution.TOLERANCE) for env in sample])
        distinct = np.unique(optimal.policy, axis=0)
        best_first = np.argsort(-self._scores(distinct))
        return distinct[best_first[:_STARTS_CLIMBED]]

    def _climb(self, policy: np.ndarray, visited: set[bytes]) -> np.ndarray:
        """Moves to a better neighbour until there is none, or until it meets a policy that an earlier climb visited."""
        score = self._scores(policy[None])[0]
        while policy.tobytes() not in visited:
            visited.add(policy.tobytes())
            for neighbours in self._neighbourhoods(policy):
                scores = self._scores(neighbours)
                if scores.max() > score + _TIE:
                    policy = neighbours[np.argmax(scores)]
                    score = scores.max()
                    break
        return policy

    def _neighbourhoods(self, policy: np.ndarray) -> Iterator[np.ndarray]:
        """Sets of neighbours, each [neighbour, state], to try in turn until one holds an improvement."""
        start_values, gains = self._measure_in_each_model(_value_and_gains, policy[None])
        is_other_action = np.arange(self.available.shape[1]) != policy[:, None]
        # Change number i gives states[i] the action actions[i]. `gains` becomes [change, model].
        states, actions = np.nonzero(self.available & is_other_action)
        gains = gains[:, states, actions].T

        def apply_changes(change_sets: Iterable[np.ndarray | list[int]], count: int) -> np.ndarray:
            """A neighbour for each set of changes, padded with the policy itself so that evaluation compiles once."""
            neighbours = np.tile(policy, (count, 1))
            for neighbour, changes in zip(neighbours, change_sets, strict=False):
                # In reverse, so that of two changes to one state the earlier, which is the better, is written last.
                neighbour[states[changes][::-1]] = actions[changes][::-1]
            return neighbours

        # Trusting the estimated gains saves evaluations, but more often ends at a worse local optimum. So it is done
        # only where evaluation is costly.
        if len(self.envs) * len(policy) > _CHEAP_STATES_IN_ALL:
            by_estimated_score = np.argsort(-self.criterion(start_values + gains))
            yield apply_changes(_doubling_prefixes(by_estimated_score), _DOUBLINGS)
        promising = np.argsort(-gains.max(axis=1))[:_CHANGES_TRIED]
        scores_alone = self._scores(apply_changes(promising[:, None], _CHANGES_TRIED))[: len(promising)]
        best_first = promising[np.argsort(-scores_alone)]
        # Where two models are equally bad, it takes a change for each to raise the worst case.
        pairs = map(list, itertools.combinations(best_first[:_CHANGES_PAIRED], 2))
        yield apply_changes([*_doubling_prefixes(best_first), *pairs], _DOUBLINGS + math.comb(_CHANGES_PAIRED, 2))


def _doubling_prefixes(changes: np.ndarray) -> list[np.ndarray]:
    """The first change, the first 2, the first 4, and so on."""
    return [changes[: 2**power] for power in range(_DOUBLINGS)]


@functools.cache
def _by_model_number(measure: Measure) -> Callable[[Any], Any]:
    """`measure` with the model given by its number, so that the models are not copied for each policy.

    The cache gives one function for each measure, so that each compiles once.
    """

    def measure_one(problem: tuple[Batch, tuple[Array, Array]]) -> Any:
        models, (model_number, policy) = problem
        return measure((models.take(model_number).tree, policy))

    return measure_one


def _available(env: Environment) -> Array:
    return env.mdp().available


def _mean_value(problem: tuple[Any, Array]) -> Array:
    """The policy's utility, averaged over all states."""
    env, policy = problem
    return policy_evaluation(env.mdp().unshaped, policy).values.mean()


def _make_finite(utilities: Array) -> Array:
    return jnp.nan_to_num(utilities, nan=-_LARGE_UTILITY, posinf=_LARGE_UTILITY, neginf=-_LARGE_UTILITY)


def _value_and_gains(problem: tuple[Any, Array]) -> tuple[Array, Array]:
    """The start value, and to first order what each change adds to it, [state, action].

    That gain is d(s) · (Q(s, a) − U(s)), where d counts the policy's discounted visits to s.
    """
    env, policy = problem
    mdp = env.mdp().unshaped
    evaluation = policy_evaluation(mdp, policy)
    values = _make_finite(evaluation.values)
    q = _make_finite(evaluation.q)
    # A policy that never ends has a finite count of visits only under a discount.
    chain = Backups.of(mdp, jnp.minimum(mdp.discount, 0.99)).under_policy(policy)
    visits = chains.occupancy(chain, mdp.start)
    # The small addition ranks the changes in states that are never visited too.
    return mdp.start_value(values), (visits[:, None] + 1e-9) * (q - values[:, None])
