"""Searching for the one deterministic policy that does best in several models."""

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
from jaxrl.planning import chains, solution
from jaxrl.planning.chains import Backups
from jaxrl.planning.iteration import policy_evaluation, value_iteration

MOST_EVALUATIONS, MOST_STATES_IN_ALL = 2_000_000, 1_000_000
_STARTS_COMPARED, _STARTS_CLIMBED = 16, 3
_DOUBLINGS, _CHANGES_TRIED, _CHANGES_PAIRED = 9, 64, 16
_FEW_STATES_IN_ALL, _LARGE = 1000, 1e9
# From start values, [..., model], to one score, [...].
Criterion = Callable[[np.ndarray], np.ndarray]


class Search:
    def __init__(self, envs: Sequence[Any], criterion: Criterion) -> None:
        self.envs, self.batch, self.criterion = envs, Batch.of(envs), criterion
        self.size, states = solution.model_size(envs[0]), envs[0].observation_space.size
        if len(envs) * states > MOST_STATES_IN_ALL:
            raise InputError(f"Models × states may be {MOST_STATES_IN_ALL:,}, not {len(envs):,} × {states:,}.")
        self.available = map_exactly(_available, self.batch, len(envs), self.size).all(axis=0)[:states]
        self.options = [np.flatnonzero(row) if row.any() else np.zeros(1, int) for row in self.available]
        self.is_exhaustive = (
            states <= chains.MOST_DENSE and math.prod(map(len, self.options)) * len(envs) <= MOST_EVALUATIONS
        )

    def best(self) -> tuple[float, np.ndarray]:
        """The score, and the actions, [state]."""
        if self.is_exhaustive:
            policies = np.stack(np.meshgrid(*self.options, indexing="ij"), axis=-1).reshape(-1, len(self.options))
        else:
            known: set[bytes] = set()
            policies = np.stack([self._climbed(start, known) for start in self._starts()])
        scores = self._scores(policies)
        # The start value says nothing of states that the policy never reaches. It should be sound there too.
        tied = policies[scores >= scores.max() - 1e-12]
        return float(scores.max()), tied[np.argmax(self._scores(tied, _mean_value))].astype(np.int32)

    def _in_each_model(self, measure: Any, policies: np.ndarray) -> Any:
        """[policy · model, ...]"""
        policy, model = np.indices((len(policies), len(self.envs))).reshape(2, -1)
        pairs = Batch.whole((model, policies.astype(np.int32)[policy]))
        problems = Batch.arranged(lambda *both: both, Batch.shared(self.batch), pairs)
        return map_exactly(_picking(measure), problems, len(model), self.size)

    def _scores(self, policies: np.ndarray, measure: Any = solution.start_value) -> np.ndarray:
        values = self._in_each_model(measure, policies).reshape(len(policies), -1)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.criterion(values), nan=-np.inf, posinf=np.inf, neginf=-np.inf)

    def _starts(self) -> np.ndarray:
        """The best of the models' own optimal policies."""
        spread = self.envs[:: math.ceil(len(self.envs) / _STARTS_COMPARED)]
        optimal = solution.plan_stacked(
            value_iteration, [(env, solution.TOLERANCE) for env in [*spread, self.envs[-1]]]
        )
        distinct = np.unique(optimal.policy, axis=0)
        return distinct[np.argsort(-self._scores(distinct))[:_STARTS_CLIMBED]]

    def _climbed(self, policy: np.ndarray, known: set[bytes]) -> np.ndarray:
        """Until no change that is tried helps, or it joins the path of an earlier climb."""
        score = self._scores(policy[None])[0]
        while policy.tobytes() not in known:
            known.add(policy.tobytes())
            for neighbours in self._neighbours(policy):
                scores = self._scores(neighbours)
                if scores.max() > score + 1e-12:
                    policy, score = neighbours[np.argmax(scores)], scores.max()
                    break
        return policy

    def _neighbours(self, policy: np.ndarray) -> Iterator[np.ndarray]:
        """Where evaluation is costly, first the few that promise most. Those lead to a worse summit more often."""
        values, gains = self._in_each_model(_first_order, policy[None])
        states, actions = np.nonzero(self.available & (np.arange(self.available.shape[1]) != policy[:, None]))
        gains = gains[:, states, actions].T

        def changed(groups: Iterable[Any], count: int) -> np.ndarray:
            # Always as many, so that their evaluation compiles once.
            result = np.tile(policy, (count, 1))
            for neighbour, changes in zip(result, groups, strict=False):
                neighbour[states[changes][::-1]] = actions[changes][::-1]
            return result

        if len(self.envs) * len(policy) > _FEW_STATES_IN_ALL:
            yield changed(_doublings(np.argsort(-self.criterion(values + gains))), _DOUBLINGS)
        likely = np.argsort(-gains.max(axis=1))[:_CHANGES_TRIED]
        alone = changed(likely[:, None], _CHANGES_TRIED)
        # Where two models are equally bad, it takes a change for each to raise the worst case.
        best = likely[np.argsort(-self._scores(alone)[: len(likely)])]
        pairs = map(list, itertools.combinations(best[:_CHANGES_PAIRED], 2))
        yield changed([*_doublings(best), *pairs], _DOUBLINGS + math.comb(_CHANGES_PAIRED, 2))


def _doublings(changes: np.ndarray) -> list[np.ndarray]:
    return [changes[: 2**power] for power in range(_DOUBLINGS)]


@functools.cache
def _picking(measure: Any) -> Any:
    """`measure` of a model by its number, so that the models are not copied for each policy."""
    return lambda problem: measure((problem[0].take(problem[1][0]).tree, problem[1][1]))


def _available(env: Any) -> Array:
    return env.mdp().available


def _mean_value(problem: tuple[Any, Array]) -> Array:
    env, policy = problem
    return policy_evaluation(env.mdp().unshaped, policy).values.mean()


def _first_order(problem: tuple[Any, Array]) -> tuple[Array, Array]:
    """The start value, and roughly what changing one action adds to it: d(s) · (Q(s, a) − U(s)), [state, action]."""
    mdp, policy = problem[0].mdp().unshaped, problem[1]
    values, q = (
        jnp.nan_to_num(each, nan=-_LARGE, posinf=_LARGE, neginf=-_LARGE) for each in policy_evaluation(mdp, policy)[:2]
    )
    # A policy that never ends has visits to count only under a discount.
    visits = chains.occupancy(Backups.of(mdp, jnp.minimum(mdp.discount, 0.99)).following(policy), mdp.start)
    return mdp.start_value(values), (visits[:, None] + 1e-9) * (q - values[:, None])
