"""What `sac` and `td3` have in common: two estimates of Q for continuous actions, each with a target network.

Inside these agents an action is in units of half its range, from −1 to 1.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.agents.q_regression import Sample, squared_error
from jaxrl.approximators import Approximator, Function
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Transition
from jaxrl.core.spaces import Box, Dict, Space
from jaxrl.core.training_only import TrainingOnly
from jaxrl.kernels.descents import Objective
from jaxrl.rules import td_target
from jaxrl.rules.optimisers import GradientStep, MakeTransformation, OptimiserState
from jaxrl.rules.scales import RewardUnit


def bounded_actions(space: Space, user: str) -> Box:
    """`space`, after checking that it is a box of floats with finite bounds, as `user` needs."""
    if not (isinstance(space, Box) and space.is_float):
        raise InputError(f"{user} needs continuous actions. For discrete ones, use dqn, pqn or ppo.")
    low, high = space.bounds
    if not space.has_finite_range.all():
        raise InputError(f"{user} needs actions with a finite range, and this environment's are {space}.")
    if np.any(low == high):
        raise InputError(f"{user} needs each action's low to be below its high, and this environment has {space}.")
    # The range is that of the bounds, whatever is usual.
    return Box(low, high, shape=space.shape)


def to_environment(actions: Box, action: Array) -> Array:
    """From [entry], between −1 and 1."""
    centre, half_width = map(jnp.asarray, actions.centre_and_half_width)
    return centre + half_width * action.reshape(actions.shape)


def from_environment(actions: Box, batch: Array) -> Array:
    """From [..., *shape] to [..., entry], between −1 and 1."""
    leading = batch.shape[: batch.ndim - len(actions.shape)]
    return jax.vmap(actions.normalise)(batch.reshape(-1, *actions.shape)).reshape(*leading, actions.size)


def values_of(critic: Function, observations: Any, actions: Array) -> Array:
    """Q(s, a), [batch], from observations' values and [batch, entry]."""
    return critic.on_batch({"obs": observations, "action": actions})[:, 0]


def lower_values(critics: list[Function], observations: Any, actions: Array) -> Array:
    """min(Q₁, Q₂), [batch], which counters the overestimation that comes from maximising."""
    return jnp.minimum(*(values_of(critic, observations, actions) for critic in critics))


def _sampled_values(critic: Function, minibatch: Sample) -> Array:
    return values_of(critic, minibatch.obs.value, minibatch.action)


class TwinCritics(NamedTuple):
    """The networks give Q in multiples of `unit`."""

    online: tuple[OptimiserState, ...]
    targets: TrainingOnly
    unit: RewardUnit

    @classmethod
    def start(
        cls, key: Array, approximator: Approximator, observations: Space, actions: Box, optimiser: MakeTransformation
    ) -> Self:
        inputs = Dict({"obs": observations, "action": Box(-1, 1, shape=actions.size)})
        functions = [approximator.init(each, inputs, 1) for each in jax.random.split(key)]
        online = tuple(OptimiserState.start(each, optimiser) for each in functions)
        return cls(online, TrainingOnly(functions), RewardUnit.start())

    @property
    def functions(self) -> list[Function]:
        return [critic.parameters for critic in self.online]

    def with_targets(self) -> Self:
        """Target networks that were dropped become copies of the critics."""
        return self._replace(targets=TrainingOnly(self.functions)) if self.targets.data is None else self

    def value(self, obs: Any, action: Array) -> Array:
        """min(Q₁, Q₂), for one observation's value and one action, in the environment's own units."""
        observations, actions = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (obs, action))
        return self.unit.size * lower_values(self.functions, observations, actions)[0]

    def having_seen(self, rewards: Array, has_learned: Array) -> Self:
        return self._replace(unit=self.unit.add(rewards, has_learned))

    def td_targets(self, batch: Transition, next_actions: Array, bonus: ArrayLike = 0.0) -> Array:
        """r + γ (min Q⁻(s′, a′) + bonus), [batch], in the networks' units."""
        next_q = lower_values(self.targets.data, batch.next_obs.value, next_actions)
        return td_target(self.unit.applied_to(batch), next_q + bonus)

    def fit(self, minibatches: Sample, step: GradientStep, target_rate: ArrayLike) -> tuple[Self, dict[str, Array]]:
        """A gradient step on each of `minibatches`, [minibatch, sample, ...], and then Q⁻ ← Q⁻ + τ (Q − Q⁻)."""
        objective = Objective(_sampled_values, squared_error)
        first, second = (critic.descend(objective, minibatches, step) for critic in self.online)
        fitted = self._replace(online=(first.state, second.state))
        targets = optax.incremental_update(fitted.functions, self.targets.data, target_rate)
        metrics = {
            "critic_loss": (first.metrics["loss"] + second.metrics["loss"]) / 2,
            "mean_q": self.unit.size * (first.metrics["mean_q"] + second.metrics["mean_q"]) / 2,
        }
        return fitted._replace(targets=TrainingOnly(targets)), metrics
