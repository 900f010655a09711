"""Posterior sampling."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.agents.model import Model, outcomes_field
from jaxrl.core import fields
from jaxrl.core.arrays import max_over_last_axis, sum_over_last_axis
from jaxrl.core.experience import Observation, Transition
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import struct
from jaxrl.core.training_only import TrainingOnly
from jaxrl.interface.agent import Agent
from jaxrl.interface.collection import Rollouts
from jaxrl.interface.environment import Environment
from jaxrl.planning.chains import Backups
from jaxrl.rules import greedy_action, masked, sampling


@struct
class State:
    model: Model
    sampled_q: Array  # Q in the model last drawn, [state, action]
    expected_q: Array  # Q in the model of the counts themselves
    actions: Discrete = fields.static()
    # Of the rewards from the means of their outcomes, summed, [state, action].
    squared_deviations: TrainingOnly = TrainingOnly(None)
    largest_reward: TrainingOnly = TrainingOnly(None)  # in size, of the environment's model and of those seen


@struct
class Bayes(Agent[State]):
    """Draws a model from its posterior, acts optimally in it for a while, and draws again.

        P(· | s, a) ~ Dirichlet(N(s, a, s′₁), ..., N(s, a, s′ₖ), 1)

    The last share is for outcomes not yet seen, taken together. Their worth is drawn from a normal distribution, and
    so is the mean of any rewards that have varied, with its standard error. So an action tried little has a widely
    varying Q, and is sometimes the best. On a bandit, which has one state, this is Thompson sampling. The learned
    policy is the optimal one of the counts themselves.
    """

    prior_mean: float = fields.real(0.0, "The expected worth of an outcome not yet seen.")
    prior_scale: float | None = fields.real(
        None,
        "That worth's spread. Its unit is the highest utility found, and at least 1, or the largest reward if that is "
        "under 1. By default 2, or 1 for a bandit.",
        0,
    )
    period: int | None = fields.static(
        None, "Steps between draws. By default 20, or 1 for a bandit.", fields.Number(1, whole=True)
    )
    sweeps: int = fields.whole(10, "Rounds of value iteration after each draw.", 1)
    outcomes: int | None = outcomes_field()

    @property
    def collection(self) -> Rollouts:
        assert self.period is not None, "prepare comes first."
        return Rollouts(self.period, environments=1)

    def prepare(self, env: Environment) -> Self:
        """Where there are other states, a draw must last, and be bold enough, to lead the agent to them."""
        is_bandit = discrete(env.observation_space, "A learned model", "states").size == 1
        prior_scale, period = (1.0, 1) if is_bandit else (2.0, 20)
        return dataclasses.replace(
            self,
            prior_scale=prior_scale if self.prior_scale is None else self.prior_scale,
            period=self.period or period,
        )

    def init(self, key: Array, env: Environment) -> State:
        model = Model.empty(env, self.outcomes)
        zeros = jnp.zeros_like(model.visits)
        actions = discrete(env.action_space, "Bayes")
        state = State(model, zeros, zeros, actions, TrainingOnly(zeros), TrainingOnly(_largest_reward(env)))
        return self._draw_and_plan(key, state)

    def resume(self, learned: State, fresh: State) -> State:
        """Without `keep_buffers`, the rewards' noise is measured afresh."""
        if learned.squared_deviations.data is not None:
            return learned
        return dataclasses.replace(
            fresh, model=learned.model, sampled_q=learned.sampled_q, expected_q=learned.expected_q
        )

    def act(self, key: Array, state: State, obs: Observation) -> Array:
        return greedy_action(state.sampled_q[obs.value], obs.legal)

    def update(self, key: Array, state: State, step: Transition) -> State:
        def count(carry: tuple[Model, Array], step: Transition) -> tuple[tuple[Model, Array], None]:
            before, squared_deviations = carry
            pair = step.obs.value, step.action
            outcome, _ = before.slot(step)
            after = before.add(step)
            # Welford's update.
            added = (step.reward - before.rewards[*pair, outcome]) * (step.reward - after.rewards[*pair, outcome])
            return (after, squared_deviations.at[pair].add(added)), None

        steps = jax.tree.map(lambda array: array[:, 0], step)
        (model, squared_deviations), _ = lax.scan(count, (state.model, state.squared_deviations.data), steps)
        largest_reward = jnp.maximum(state.largest_reward.data, jnp.abs(step.reward).max())
        state = dataclasses.replace(
            state,
            model=model,
            squared_deviations=TrainingOnly(squared_deviations),
            largest_reward=TrainingOnly(largest_reward),
        )
        return self._draw_and_plan(key, state)

    def _draw_and_plan(self, key: Array, state: State) -> State:
        assert self.prior_scale is not None, "prepare comes first."
        model = state.model
        dirichlet_key, normal_key = jax.random.split(key)
        # Independent gamma draws, divided by their sum, are a Dirichlet draw.
        shares = sampling.gamma(dirichlet_key, jnp.pad(model.counts, ((0, 0), (0, 0), (0, 1)), constant_values=1))
        shares /= sum_over_last_axis(shares)[..., None]
        least_unit = jnp.minimum(1, state.largest_reward.data)
        prior_std = self.prior_scale * jnp.maximum(least_unit, state.expected_q.max())
        unseen_share = shares[..., -1]
        reward_variance = jnp.abs(state.squared_deviations.data) / jnp.maximum(model.visits * (model.visits + 1), 1)
        # The sum of the two normal draws is one normal draw.
        std = jnp.sqrt((unseen_share * prior_std) ** 2 + reward_variance)
        bonus = unseen_share * self.prior_mean + std * jax.random.normal(normal_key, model.visits.shape)
        legal = model.legal_actions(state.actions, jnp.arange(len(shares)))

        def value_iteration(backups: Backups, bonus: ArrayLike, q: Array) -> Array:
            return lax.fori_loop(0, self.sweeps, lambda _, q: bonus + backups(max_over_last_axis(masked(q, legal))), q)

        sampled_q = value_iteration(model.backups(shares[..., :-1]), bonus, state.sampled_q)
        expected_q = value_iteration(model.backups(), 0, state.expected_q)
        return dataclasses.replace(state, sampled_q=sampled_q, expected_q=expected_q)

    def policy(self, state: State, obs: Observation) -> Array:
        return greedy_action(state.expected_q[obs.value], obs.legal)

    def utility(self, state: State, obs: Observation) -> Array:
        return max_over_last_axis(masked(state.expected_q[obs.value], obs.legal))


def _largest_reward(env: Environment) -> Array:
    """In size, or 1 if there is no model. To go by the rewards seen alone would end the search for a larger one."""
    if not env.has_mdp:
        return jnp.ones(())
    model = env.mdp()
    largest = jnp.max(jnp.abs(jnp.asarray(model.rewards)), where=model.probabilities > 0, initial=0)
    return jnp.where(largest > 0, largest, 1).astype(float)
