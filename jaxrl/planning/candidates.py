"""Acting safely when the true model is one of several.

One policy must serve in all of them, so the best is not the solution of their average: that would be a world that
picks its model afresh at each step.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.batches import Batch, group, map_exactly
from jaxrl.core.errors import InputError
from jaxrl.core.mdp import MDP
from jaxrl.core.trials import Trials
from jaxrl.interface.environment import Environment
from jaxrl.planning import solution
from jaxrl.planning.hill_climbing import Criterion, HillClimbing
from jaxrl.planning.iteration import policy_evaluation
from jaxrl.planning.solution import Solution


def log_likelihood(mdp: MDP, step: Trials) -> Array:
    """log P(s′, r | s, a) for one step, as far as it is known. Bayes' rule adds this to each model's log weight."""
    state_action = step.obs, step.action
    reward_is_unknown = jnp.isnan(step.reward)
    # These two have a flag for each outcome of the action.
    reward_matches = reward_is_unknown | jnp.isclose(mdp.rewards[state_action], step.reward, rtol=1e-4, atol=1e-6)
    outcome_matches = reward_matches & (mdp.successors[state_action] == step.next_obs)
    probability = jnp.sum(mdp.probabilities[state_action], where=outcome_matches)
    return jnp.where(step.complete, jnp.log(probability), 0)


@dataclasses.dataclass(frozen=True)
class SafePolicy:
    """One policy for all candidates.

    Attributes:
        value: its weighted or its worst start value.
        per_model: its utilities in each candidate, as a solution with a leading axis.
        exact: true if every deterministic policy was tried. If not, none of the most promising changes improves it.
    """

    value: float
    per_model: Solution
    exact: bool

    @property
    def policy(self) -> np.ndarray:
        return self.per_model.policy[0]

    def policy_by_label(self) -> dict[str, str]:
        return self.per_model[0].policy_by_label()


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Environments that differ only in their numbers, with the probability that each is the true one."""

    envs: tuple[Environment, ...]
    log_weights: np.ndarray

    @classmethod
    def of(cls, envs: Sequence[Environment], prior: Any = None) -> "Candidates":
        solution.require_finite(envs[0])
        if len(group(envs)) > 1:
            raise InputError("Candidate models must have the same states and actions, and the same static fields.")
        prior = np.ones(len(envs)) if prior is None else np.asarray(prior, float)
        if prior.shape != (len(envs),) or not (np.all(prior >= 0) and 0 < prior.sum() < np.inf):
            raise InputError(f"prior must be {len(envs)} weights of 0 or more, not all 0.")
        return cls(tuple(envs), np.log(prior, out=np.full_like(prior, -np.inf), where=prior > 0))

    @property
    def weights(self) -> np.ndarray:
        """P(h | experience), [candidate]."""
        weights = np.exp(self.log_weights - self.log_weights.max())
        return weights / weights.sum()

    def updated(self, trials: Trials) -> "Candidates":
        """P(h | e) ∝ P(h) · Π P(s′, r | s, a, h)"""
        if not trials.has_actions or solution.model_shape(self.envs[0]).instant is not None:
            raise InputError("A posterior needs trials with their actions, and models without inner states.")
        problems = Batch.arranged(lambda env, steps: (env, steps), Batch.of(self.envs), Batch.shared(trials))
        entries_each = solution.model_size(self.envs[0]) + len(trials.obs)
        log_weights = self.log_weights + map_exactly(_total_log_likelihood, problems, len(self.envs), entries_each)
        if np.all(log_weights == -np.inf):
            raise InputError("These trials are impossible in every candidate model.")
        return Candidates(self.envs, log_weights)

    def bayesian(self) -> SafePolicy:
        """argmax over π of Σₕ P(h | e) · U_h^π"""
        weights = self.weights[self._possible]

        def expected_value(values: np.ndarray) -> np.ndarray:
            # A weight can underflow to 0, and 0 · ∞ would be NaN.
            return np.sum(weights * np.where(weights > 0, values, 0), axis=-1)

        return self._best_policy(expected_value)

    def robust(self) -> SafePolicy:
        """argmax over π of minₕ U_h^π, over the candidates not yet ruled out."""
        return self._best_policy(functools.partial(np.min, axis=-1))

    @property
    def _possible(self) -> np.ndarray:
        """The positions of the candidates that are not ruled out."""
        return np.flatnonzero(self.log_weights > -np.inf)

    def _best_policy(self, criterion: Criterion) -> SafePolicy:
        optimiser = HillClimbing([self.envs[position] for position in self._possible], criterion)
        value, policy = optimiser.best()
        per_model = solution.plan_stacked(policy_evaluation, [(env, policy) for env in self.envs])
        return SafePolicy(value, per_model, optimiser.is_exhaustive)


def _total_log_likelihood(problem: tuple[Environment, Trials]) -> Array:
    """Σ log P(s′, r | s, a) over all the recorded steps, in one candidate."""
    env, steps = problem
    return jnp.sum(jax.vmap(functools.partial(log_likelihood, env.mdp()))(steps))
