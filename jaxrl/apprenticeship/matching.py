"""Inverse RL by feature matching."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl import agents
from jaxrl.apprenticeship.demonstrations import Demonstrations, count_field, iterations_field
from jaxrl.apprenticeship.inverse import InverseAgent, data_field, optimal_policy, with_metrics
from jaxrl.apprenticeship.rewards import Rewarded, features_field, most_discount_field
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Observation, Update
from jaxrl.core.structs import struct
from jaxrl.engine.evaluation import Evaluator
from jaxrl.engine.train import train
from jaxrl.interface.adapters import AgentLike, EnvironmentLike, as_agent, as_environment
from jaxrl.interface.agent import Agent
from jaxrl.interface.environment import Environment
from jaxrl.interface.episodes import Actor, play
from jaxrl.rules import returns

# A learner's μ is estimated from this many episodes, each of at most this many steps.
_SAMPLED_EPISODES = 32
_SAMPLED_STEPS = 500
_MAX_EXCHANGES = 300
_FEWEST_POLICIES = 30
_MAX_POLICIES = 300


class State(NamedTuple):
    """Arrays with a first axis over the iterations hold zeros beyond `iteration`."""

    expert: Array  # μ of the expert, [feature]
    past_weights: Array  # each iteration's θ, [iteration, feature]
    policies: Any  # and its policy: actions, [iteration, state], or the learner's stacked states
    gaps: Array  # μ of the expert less that policy's, [iteration, feature]
    mixture: Array  # the chance of following each policy for a whole episode, [iteration]
    iteration: Array  # the policies found so far
    lower_bound: Array  # no mixture can come nearer to the expert than this
    converged: Array
    replanned: Array | None  # with `recorded_in`, the actions in the run's own environment, [state]

    @property
    def gap(self) -> Array:
        """μ of the expert less the mixture's, [feature]."""
        return jnp.where(self.iteration > 0, _combination(self.mixture, self.gaps), self.expert)

    @property
    def distance(self) -> Array:
        """From the expert to the mixture. For any ‖θ‖ ≤ 1, their values differ by at most this / (1 − γ)."""
        return jnp.linalg.norm(self.gap)

    @property
    def best(self) -> Array:
        """The iteration whose own policy is nearest to the expert."""
        is_found = jnp.arange(len(self.gaps)) < self.iteration
        return jnp.argmin(jnp.where(is_found, jnp.linalg.norm(self.gaps, axis=1), jnp.inf))

    @property
    def weights(self) -> Array:
        """The θ for which that policy is optimal."""
        return self.past_weights[self.best]


@struct
class FeatureMatching(InverseAgent[State]):
    """Finds policies whose feature expectations μ, mixed, match the expert's (Abbeel and Ng, 2004).

    Each iteration takes θ ∝ μ_expert − μ_mixture, finds the optimal policy for the reward θ · f, and mixes it in.
    Max-margin takes the nearest of all mixtures. Projection only moves towards the newest policy.
    The guarantee is about the mixture, but the policy reported is the best single one.
    """

    data: Any = data_field()
    demonstrations: int | None = count_field()
    features: Any = features_field()
    projection: bool = fields.flag(False, "Use the projection loop, not the max-margin one.")
    iterations: Any = iterations_field(
        f"The most policies to find. By default one for each feature, but from {_FEWEST_POLICIES} to {_MAX_POLICIES}.",
        None,
    )
    tolerance: float = fields.real(
        0.02, "It has converged once the distance can fall by at most this share of ‖μ_expert‖.", 0
    )
    most_discount: float = most_discount_field()
    learner: AgentLike | None = fields.field(
        None,
        "The agent that finds each policy. By default the planner, or with no model reinforce.",
        fields.Part(agents.NAMES, "update"),
    )
    learner_steps: int = fields.whole(100_000, "A learner's steps for each policy.", 1)
    recorded_in: EnvironmentLike | None = fields.data(None)
    world: EnvironmentLike | None = fields.data(None)

    def prepare(self, env: Environment) -> Self:
        if self.learner is not None and self.recorded_in is not None:
            raise InputError("recorded_in needs a finite environment, in which to plan again, and no learner.")
        if self.learner is not None and as_agent(self.learner).has_memory:
            raise InputError("The learner of inverse RL cannot have memory.")
        prepared = super().prepare(env)
        # A mixture may need a policy for each feature, and long before that the single policies are all poor.
        enough = min(max(len(prepared.source().labels), _FEWEST_POLICIES), _MAX_POLICIES)
        return dataclasses.replace(prepared, iterations=self.iterations or enough)

    @property
    def _learner(self) -> Agent[Any] | None:
        """None stands for the planner."""
        if self.learner is not None:
            return as_agent(self.learner)
        assert self.world is not None, "prepare comes first."
        return None if as_environment(self.world).has_mdp else agents.Reinforce()

    def _best_response(self, key: Array, env: Rewarded) -> tuple[Any, Array]:
        """A policy for this environment's reward, and its μ."""
        if self._learner is None:
            policy = optimal_policy(env)
            return policy, env.exact_expectations(policy)
        train_key, play_key = jax.random.split(key)
        learner = self._learner.prepare(env)
        learned = train(train_key, learner, env, steps=self.learner_steps, reports=1).state
        return learned, _sampled_expectations(play_key, Actor(Evaluator(learner, learned), None, env), env)

    def init(self, key: Array, env: Environment) -> State:
        shapes = jax.eval_shape(self._best_response, key, self.source())
        policies, zeros = jax.tree.map(lambda one: jnp.zeros((self.iterations, *one.shape), one.dtype), shapes)
        return State(
            expert=self.expert_expectations(key, from_model=self._learner is None),
            past_weights=zeros,
            policies=policies,
            gaps=zeros,
            mixture=jnp.zeros(self.iterations),
            iteration=jnp.zeros((), jnp.int32),
            lower_bound=jnp.zeros(()),
            converged=jnp.zeros((), bool),
            replanned=None if self.recorded_in is None else policies[0],
        )

    def update(self, key: Array, state: State, step: object) -> Update[State]:
        is_done = state.converged | (state.iteration >= self.iterations)
        # Under `vmap`, `cond` would copy the model for each run, and go on planning when all runs are done.
        rounds = jnp.where(is_done, 0, 1)
        return with_metrics(lax.fori_loop(0, rounds, lambda _, state: self._add_policy(key, state), state))

    def _add_policy(self, key: Array, state: State) -> State:
        new = state.iteration
        weights = state.gap / jnp.maximum(state.distance, 1e-30)
        policy, expectations = self._best_response(key, self.source().with_weights(weights))
        gap = state.expert - expectations
        gaps = state.gaps.at[new].set(gap)

        # The point nearest to the expert on the line from the old mixture to the new policy.
        towards_new = state.gap - gap
        nearest = jnp.sum(state.gap * towards_new) / jnp.maximum(jnp.sum(towards_new**2), 1e-30)
        share = jnp.where(new == 0, 1, jnp.clip(nearest, 0, 1))
        mixture = ((1 - share) * state.mixture).at[new].set(share)
        near_enough = self.tolerance * jnp.linalg.norm(state.expert)
        if not self.projection:
            mixture = _nearest_mixture(gaps, mixture, jnp.arange(self.iterations) <= new, near_enough)

        # No policy does better along θ than the planner's, which bounds the distance. A learner's policy does not.
        lower_bound = state.lower_bound
        if self._learner is None:
            lower_bound = jnp.maximum(lower_bound, jnp.sum(weights * gap))
        state = state._replace(
            past_weights=state.past_weights.at[new].set(weights),
            policies=jax.tree.map(lambda policies, one: policies.at[new].set(one), state.policies, policy),
            gaps=gaps,
            mixture=mixture,
            iteration=new + 1,
            lower_bound=lower_bound,
        )
        replanned = None if self.recorded_in is None else optimal_policy(self.recovered(state))
        return state._replace(converged=state.distance - lower_bound <= near_enough, replanned=replanned)

    def policy(self, state: State, obs: Observation) -> Any:
        if state.replanned is not None:
            return state.replanned[obs.value]
        best = jax.tree.map(lambda policies: policies[state.best], state.policies)
        return best[obs.value] if self._learner is None else self._learner.policy(best, obs)


def _sampled_expectations(key: Array, actor: Actor, env: Rewarded) -> Array:
    """μ of the actor's policy, from the first episode of each of several rollouts."""

    def one_episode(key: Array, number: Array) -> tuple[Demonstrations, Array]:
        _, played = play(actor, key, _SAMPLED_STEPS)
        steps = played.transition
        durations = jnp.ones(_SAMPLED_STEPS, int) if played.duration is None else played.duration
        ages = jnp.cumsum(durations) - durations
        episode = jnp.full(_SAMPLED_STEPS, number)
        recorded = Demonstrations(episode, ages, steps.obs.value, steps.action, steps.next_obs.value, _SAMPLED_EPISODES)
        return recorded, returns.first_episode(steps.ended)

    episodes = jax.vmap(one_episode)(jax.random.split(key, _SAMPLED_EPISODES), jnp.arange(_SAMPLED_EPISODES))
    recorded, is_used = jax.tree.map(lambda array: lax.collapse(array, 0, 2), episodes)
    return env.sampled_expectations(recorded, is_used, from_model=False)


def _combination(mixture: Array, points: Array) -> Array:
    return jnp.matmul(mixture, points, precision="highest")


class _Iterate(NamedTuple):
    exchanges: Array
    mixture: Array
    converged: Array


def _nearest_mixture(points: Array, mixture: Array, is_usable: Array, near_enough: Array) -> Array:
    """The convex combination of `points` nearest to 0, which is the dual of the max-margin problem.

    This is the pairwise Frank–Wolfe method. Each exchange moves weight from the point along which the squared distance
    has the largest gradient to the one along which it has the smallest.
    """

    def exchange(iterate: _Iterate) -> _Iterate:
        mixture = iterate.mixture
        gradient = jnp.sum(points * _combination(mixture, points)[None], axis=1)
        receiver = jnp.argmin(jnp.where(is_usable, gradient, jnp.inf))
        donor = jnp.argmax(jnp.where(mixture > 0, gradient, -jnp.inf))
        slope = gradient[donor] - gradient[receiver]
        curvature = jnp.sum((points[receiver] - points[donor]) ** 2)
        moved = jnp.minimum(slope / jnp.maximum(curvature, 1e-30), mixture[donor])
        squared_distance = jnp.sum(gradient * mixture)
        converged = (slope <= 0.05 * squared_distance) | (squared_distance <= near_enough**2)
        return _Iterate(iterate.exchanges + 1, mixture.at[receiver].add(moved).at[donor].add(-moved), converged)

    def goes_on(iterate: _Iterate) -> Array:
        return ~iterate.converged & (iterate.exchanges < _MAX_EXCHANGES)

    return lax.while_loop(goes_on, exchange, _Iterate(jnp.zeros((), jnp.int32), mixture, jnp.zeros((), bool))).mixture
