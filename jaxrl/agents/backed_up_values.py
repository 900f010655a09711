"""What `td-gammon` and `samuel` have in common: they play by look-ahead, and learn from its results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrl.core.distributions import Categorical
from jaxrl.core.experience import Decision, Transition
from jaxrl.games.players import evenly_among_best
from jaxrl.interface.game import Game
from jaxrl.kernels.descents import Objective
from jaxrl.rules.epochs import Epochs
from jaxrl.rules.optimisers import Descended, GradientStep, OptimiserState
from jaxrl.rules.returns import backed_up_returns


class Lookahead(NamedTuple):
    """What the look-ahead from one state found. `inputs` are those of the evaluation in that state."""

    inputs: Any
    is_settled: Array
    value: Array
    was_followed: Array


class Sample(NamedTuple):
    inputs: Any
    target: Array
    weight: Array


def decide(key: Array, game: Game, state: Any, values: Array, inputs: Any, epsilon: ArrayLike) -> Decision:
    """One of the moves with the best of `values`, [action], or with the chance ε any legal one."""
    explore_key, move_key = jax.random.split(key)
    is_best = evenly_among_best(values)
    explores = jax.random.uniform(explore_key) < epsilon
    action = Categorical(jnp.where(explores, game.legal(state), is_best)).sample(move_key)
    return Decision(action, extras=Lookahead(inputs, game.is_settled(state), values.max(), is_best[action] > 0))


def fit(
    key: Array,
    evaluation: OptimiserState,
    predict: Callable[[Any, Any], Array],
    steps: Transition,
    trace_decay: ArrayLike,
    epochs: Epochs,
    gradient_step: GradientStep,
) -> Descended:
    """Move `predict(parameters, inputs)` towards the λ-returns of a rollout, in the states that a search evaluates."""
    found: Lookahead = steps.extras
    # λ applies from one settled state to the next, however many moves lie between.
    decays = jnp.where(jnp.roll(found.is_settled, -1, axis=0), trace_decay, 1.0)
    targets = backed_up_returns(steps, found.value, jnp.where(found.was_followed, decays, 0.0))
    samples = Sample(found.inputs, targets, jnp.where(found.is_settled, 1.0, 0.0))
    minibatches = epochs.shuffled(key, jax.tree.map(lambda array: lax.collapse(array, 0, 2), samples))
    objective = Objective(lambda parameters, minibatch: predict(parameters, minibatch.inputs), _loss)
    return evaluation.descend(objective, minibatches, gradient_step)


def _loss(value: Array, sample: Sample) -> tuple[Array, dict[str, Array]]:
    return sample.weight * (value - sample.target) ** 2 / 2, {}
