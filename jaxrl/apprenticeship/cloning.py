"""Imitation: behaviour cloning, and DAgger."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl import approximators
from jaxrl.agents import fixed_policy
from jaxrl.apprenticeship.demonstrations import Demonstrations, count_field, iterations_field
from jaxrl.approximators import MLP, Approximator
from jaxrl.core import fields
from jaxrl.core.distributions import log_probabilities
from jaxrl.core.protocols import Environment
from jaxrl.core.structs import struct
from jaxrl.engine import loop
from jaxrl.rules import sampling, trees
from jaxrl.rules.optimiser import OptimiserState

_MOST_GRADIENT = 100.0


class State(NamedTuple):
    actor: OptimiserState
    draw: Array  # the words of the key that picks this run's demonstrations
    asked: tuple[Array, Array] | None  # observations and the expert's answers, [iteration, query, ...]
    iteration: Array


@struct
class Cloning:
    """Learns to predict the expert's actions: maximises Σ log π(a | s), and then takes the likeliest action.

    Given an `expert` to ask, it is DAgger (Ross, Gordon and Bagnell, 2011). After each iteration the learner acts,
    and the expert's choices in the states that it reached join the data.
    """

    data: Any = fields.data()
    demonstrations: int | None = count_field()
    learning_rate: float = fields.real(0.01, "Adam's step size.", 0)
    iterations: int = iterations_field("Rounds of training.")
    batches: int = fields.whole(50, "Gradient steps in each round.", 1)
    batch_size: int = fields.whole(256, "Steps in each minibatch.", 1, static=True)
    expert: Any = fixed_policy.optional_policy_field("The policy to ask, for DAgger.")
    queries: int = fields.whole(200, "States that the expert is asked about in each round.", 1, static=True)
    approximator: Approximator | None = approximators.approximator("The form of the policy.", continuous="an MLP")
    world: Any = fields.data(None)
    offline: ClassVar[bool] = True

    def __check_init__(self) -> None:
        vars(self)["data"] = Demonstrations.of(self.data)
        self.data.check_count(self.demonstrations)

    def prepare(self, env: Environment) -> "Cloning":
        return self if self.expert is None else dataclasses.replace(self, expert=self.expert.fitted(env), world=env)

    def init(self, key: Array, env: Environment) -> State:
        actor_key, draw_key = jax.random.split(key)
        form = self.approximator or approximators.fitting(env.observation_space, MLP(rescale=True))
        actor = approximators.build_policy(form, actor_key, env.observation_space, env.action_space)
        room = self.iterations, self.queries
        obs, action = (jnp.zeros((*room, *array.shape[1:]), array.dtype) for array in (self.data.obs, self.data.action))
        asked = None if self.expert is None else (obs, action)
        return State(
            OptimiserState.start(actor), jax.random.bits(draw_key, (2,), jnp.uint32), asked, jnp.zeros((), jnp.int32)
        )

    def act(self, key: Array, state: State, obs: Array) -> Array:
        return self.policy(state, obs)

    def update(self, key: Array, state: State, step: None) -> State:
        fit_key, play_key, answer_key = jax.random.split(key, 3)
        examples: tuple[Array, ...] = self.data.obs, self.data.action
        usable = self.data.chosen(jax.random.wrap_key_data(state.draw, impl="threefry2x32"), self.demonstrations)
        if state.asked is not None:
            flat = (array.reshape(-1, *array.shape[2:]) for array in state.asked)
            examples = tuple(jnp.concatenate(both) for both in zip(examples, flat, strict=True))
            usable = jnp.concatenate([usable, jnp.repeat(jnp.arange(self.iterations) < state.iteration, self.queries)])
        (rows,) = jnp.nonzero(usable, size=len(usable))

        def descend(number: Array, actor: OptimiserState) -> OptimiserState:
            picked = rows[sampling.below(jax.random.fold_in(fit_key, number), self.batch_size, usable.sum())]
            obs, action = (array[picked] for array in examples)
            gradient = jax.grad(lambda policy: -log_probabilities(policy.on_batch(obs), action).mean())(
                actor.parameters
            )
            return actor.after(gradient, self.learning_rate, _MOST_GRADIENT)

        later = state._replace(
            actor=lax.fori_loop(0, self.batches, descend, state.actor), iteration=state.iteration + 1
        )
        if state.asked is not None:
            reached = loop.play(self, self.world, later, play_key, self.queries)[1].transition.obs
            answers = jax.vmap(lambda key, obs: self.expert(None, obs).sample(key))(
                jax.random.split(answer_key, self.queries), reached
            )
            new = zip(state.asked, (reached, answers), strict=True)
            obs, action = (array.at[state.iteration].set(values.astype(array.dtype)) for array, values in new)
            later = later._replace(asked=(obs, action))
        return trees.where(state.iteration < self.iterations, later, state)

    def policy(self, state: State, obs: Array) -> Array:
        return state.actor.parameters(obs).mode
