"""Inverse RL by feature matching."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl import agents
from jaxrl.apprenticeship import inverse, rewards
from jaxrl.apprenticeship.demonstrations import Demonstrations, count_field, iterations_field
from jaxrl.apprenticeship.rewards import Rewarded
from jaxrl.core import fields
from jaxrl.core.protocols import is_finite
from jaxrl.core.structs import struct
from jaxrl.engine import loop, train
from jaxrl.engine.evaluation import Evaluator
from jaxrl.rules import returns

_TRIAL_EPISODES, _TRIAL_STEPS, _MOST_EXCHANGES = 32, 500, 300
_FEWEST_POLICIES, _MOST_POLICIES = 30, 300


class State(NamedTuple):
    """Arrays with a first axis over the iterations hold zeros beyond `found`."""

    expert: Array  # μ of the expert, [feature]
    tried: Array  # each iteration's θ, [iteration, feature]
    policies: Any  # and its policy: actions, [iteration, state], or the learner's stacked states
    gaps: Array  # μ of the expert less that policy's, [iteration, feature]
    mixture: Array  # the chance of following each policy for a whole episode, [iteration]
    found: Array
    floor: Array  # no mixture can come nearer than this
    converged: Array
    replanned: Array | None  # with `recorded_in`, the actions in the run's own environment, [state]

    @property
    def gap(self) -> Array:
        return jnp.where(self.found > 0, _mixed(self.mixture, self.gaps), self.expert)

    @property
    def distance(self) -> Array:
        """From the expert to the mixture. For any ‖θ‖ ≤ 1, their values differ by at most this / (1 − γ)."""
        return jnp.linalg.norm(self.gap)

    @property
    def best(self) -> Array:
        """The iteration whose own policy is nearest to the expert."""
        return jnp.argmin(
            jnp.where(jnp.arange(len(self.gaps)) < self.found, jnp.linalg.norm(self.gaps, axis=1), jnp.inf)
        )

    @property
    def weights(self) -> Array:
        """The θ for which that policy is optimal."""
        return self.tried[self.best]


@struct
class FeatureMatching:
    """Finds policies whose feature expectations μ, mixed, match the expert's (Abbeel and Ng, 2004).

    Each iteration takes θ ∝ μ_expert − μ_mixture, finds the optimal policy for the reward θ · f, and mixes it in.
    Max-margin takes the nearest of all mixtures. Projection only moves towards the newest policy.
    The guarantee is about the mixture, but the policy reported is the best single one.
    """

    data: Any = fields.data()
    demonstrations: int | None = count_field()
    features: Any = rewards.features_field()
    projection: bool = fields.flag(False, "Use the projection loop, not the max-margin one.")
    iterations: Any = iterations_field(
        f"The most policies to find. By default one for each feature, but from {_FEWEST_POLICIES} to {_MOST_POLICIES}.",
        None,
    )
    tolerance: float = fields.real(
        0.02, "It has converged once the distance can fall by at most this share of ‖μ_expert‖.", 0
    )
    most_discount: float = rewards.most_discount_field()
    learner: Any = fields.field(
        None,
        "The agent that finds each policy. By default the planner, or with no model reinforce.",
        fields.Part(agents.NAMES, "update"),
    )
    learner_steps: int = fields.whole(100_000, "A learner's steps for each policy.", 1)
    recorded_in: Any = fields.data(None)
    world: Any = fields.data(None)
    offline: ClassVar[bool] = True

    __check_init__ = inverse.check
    recovered, measures = inverse.recovered, inverse.measures

    def prepare(self, env: Any) -> "FeatureMatching":
        # A mixture may need a policy for each feature, and long before that the single policies are all poor.
        prepared = inverse.prepare(self, env)
        enough = min(max(len(inverse.source(prepared).labels), _FEWEST_POLICIES), _MOST_POLICIES)
        return dataclasses.replace(prepared, iterations=self.iterations or enough)

    @property
    def _learner(self) -> Any:
        return self.learner or (None if is_finite(self.world) else agents.Reinforce())

    def _respond(self, key: Array, world: Rewarded) -> tuple[Any, Array]:
        """A policy for this reward, and its μ."""
        if self._learner is None:
            policy = inverse.optimal_policy(world)
            return policy, world.exact_expectations(policy)
        train_key, trial_key = jax.random.split(key)
        run = train.train(train_key, loop.prepared(self._learner, world), world, self.learner_steps, None, 1, False)

        def trial(key: Array) -> tuple[Array, ...]:
            steps, _, durations = loop.play(Evaluator(run.policy.agent, run.state), world, None, key, _TRIAL_STEPS)[1]
            ages = jnp.arange(_TRIAL_STEPS) if durations is None else jnp.cumsum(durations) - durations
            return returns.first_episode(steps.ended), ages, steps.obs, steps.action, steps.next_obs

        trials = jax.vmap(trial)(jax.random.split(trial_key, _TRIAL_EPISODES))
        used, age, obs, action, next_obs = (each.reshape(-1, *each.shape[2:]) for each in trials)
        steps = Demonstrations(
            jnp.arange(_TRIAL_EPISODES).repeat(_TRIAL_STEPS), age, obs, action, next_obs, _TRIAL_EPISODES
        )
        return run.state, world.sampled_expectations(steps, used, from_model=False)

    def init(self, key: Array, env: Any) -> State:
        expert = inverse.expert_expectations(self, key, from_model=self._learner is None)
        shapes = jax.eval_shape(self._respond, key, inverse.source(self))
        policies, gaps = jax.tree.map(lambda one: jnp.zeros((self.iterations, *one.shape), one.dtype), shapes)
        return State(
            expert,
            gaps,
            policies,
            gaps,
            jnp.zeros(self.iterations),
            jnp.zeros((), jnp.int32),
            jnp.zeros(()),
            jnp.zeros((), bool),
            None if self.recorded_in is None else policies[0],
        )

    def update(self, key: Array, state: State, step: None) -> State:
        return lax.cond(
            state.converged | (state.found >= self.iterations), lambda: state, lambda: self._iterate(key, state)
        )

    def _iterate(self, key: Array, state: State) -> State:
        at, weights = state.found, state.gap / jnp.maximum(state.distance, 1e-30)
        policy, expectations = self._respond(key, inverse.source(self).paying(weights))
        gap = state.expert - expectations
        tried, policies, gaps = jax.tree.map(lambda all_, new: all_.at[at].set(new), state[1:4], (weights, policy, gap))
        towards = state.gap - gap
        share = jnp.where(
            at == 0, 1, jnp.clip(jnp.sum(state.gap * towards) / jnp.maximum(jnp.sum(towards**2), 1e-30), 0, 1)
        )
        mixture = ((1 - share) * state.mixture).at[at].set(share)
        near_enough = self.tolerance * jnp.linalg.norm(state.expert)
        if not self.projection:
            mixture = _nearest_mixture(gaps, mixture, jnp.arange(self.iterations) <= at, near_enough)
        # No policy does better along θ than the planner's. A learner proves nothing.
        floor = jnp.maximum(state.floor, jnp.sum(weights * gap)) if self._learner is None else state.floor
        later = state._replace(tried=tried, policies=policies, gaps=gaps, mixture=mixture, found=at + 1, floor=floor)
        replanned = None if self.recorded_in is None else inverse.optimal_policy(self.recovered(later))
        return later._replace(converged=later.distance - floor <= near_enough, replanned=replanned)

    def policy(self, state: State, obs: Array) -> Any:
        if state.replanned is not None:
            return state.replanned[obs]
        best = jax.tree.map(lambda policies: policies[state.best], state.policies)
        return best[obs] if self._learner is None else self._learner.policy(best, obs)


def _mixed(mixture: Array, points: Array) -> Array:
    return jnp.matmul(mixture, points, precision="highest")


def _nearest_mixture(points: Array, mixture: Array, usable: Array, near_enough: Array) -> Array:
    """The convex combination of `points` nearest to 0, which is the dual of the max-margin problem.

    Each exchange moves weight from the point that pulls furthest away to the one that pulls nearest.
    """

    def exchange(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, mixture, _ = state
        pulls = jnp.sum(points * _mixed(mixture, points)[None], axis=1)
        gains, loses = (
            jnp.argmin(jnp.where(usable, pulls, jnp.inf)),
            jnp.argmax(jnp.where(mixture > 0, pulls, -jnp.inf)),
        )
        slope, curvature = pulls[loses] - pulls[gains], jnp.sum((points[gains] - points[loses]) ** 2)
        moved = jnp.minimum(slope / jnp.maximum(curvature, 1e-30), mixture[loses])
        squared_distance = jnp.sum(pulls * mixture)
        settled = (slope <= 0.05 * squared_distance) | (squared_distance <= near_enough**2)
        return count + 1, mixture.at[gains].add(moved).at[loses].add(-moved), settled

    first: tuple[Array, ...] = jnp.zeros((), jnp.int32), mixture, jnp.zeros((), bool)
    return lax.while_loop(lambda state: ~state[2] & (state[0] < _MOST_EXCHANGES), exchange, first)[1]
