"""The contract for agents."""

import abc
import dataclasses
from typing import Any, Generic, Self, TypeVar

import jax
from jax import Array

from jaxrl.core.distributions import Distribution, as_table_row, checked_sample
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation, Transition, Update
from jaxrl.core.metrics import Metric
from jaxrl.core.training_only import is_marked
from jaxrl.interface.collection import Collection, SingleSteps
from jaxrl.interface.environment import Environment, state_observations
from jaxrl.rules.optimisers import OptimiserState
from jaxrl.rules.replay import Replay

State = TypeVar("State")


class Agent(abc.ABC, Generic[State]):
    """A frozen pytree of hyperparameters, written for one run with no batch axis. What it learns is a separate state.

    A subclass has `init`, `update` and `policy`. To override any other member declares that capability. Its methods
    get an `Observation`, which holds the legal actions and its memory beside the `value` that the environment gave.
    A simple class with four methods need not inherit from this one: see docs/extending.md.
    """

    @abc.abstractmethod
    def init(self, key: Array, env: Environment) -> State:
        """The state before any experience: any pytree of arrays."""

    def act(self, key: Array, state: State, obs: Observation) -> Array | Decision:
        """The action to take while learning. By default a sample from `policy`."""
        return sample_decision(self.policy(state, obs), key)

    @abc.abstractmethod
    def update(self, key: Array, state: State, step: Transition) -> State | Update[State]:
        """Learn from the experience that `collection` gives."""

    @abc.abstractmethod
    def policy(self, state: State, obs: Observation) -> Array | Distribution | Decision:
        """What has been learned, without exploration: an action, or a distribution over actions."""

    def utility(self, state: State, obs: Observation) -> Array:
        """Its estimate of U, for the RMS error."""
        raise InputError(f"{self.class_name} does not estimate utilities.")

    def initial_memory(self, state: State) -> Any:
        """Its memory at the start of each episode: any pytree of arrays. `act` and `policy` then return `Decision`s."""
        return None

    def prepare(self, env: Environment) -> Self:
        """A copy fitted to the environment, made once for each configuration, outside `jit`."""
        return self

    def resume(self, learned: State, fresh: State) -> State:
        """The state from which training goes on, in a new episode. `fresh` is what `init` gives.

        By default a replay buffer or an optimiser's moments start afresh if `learned` has dropped them.
        """

        def is_part(node: object) -> bool:
            return isinstance(node, Replay | OptimiserState) or is_marked(node)

        def choose(old: Any, new: Any) -> Any:
            if isinstance(old, Replay):
                return new if old.rows.data is None else old
            if isinstance(old, OptimiserState):
                return new._replace(parameters=old.parameters) if old.moments.data is None else old
            if is_marked(old) and old.data is None:
                # It could be a target network, which must not become a new random one.
                raise InputError(
                    f"start_from lacks a part that {self.class_name} marks as {type(old).__name__}. Train the first "
                    "run with keep_buffers=True, or override resume(learned, fresh) to make that part again."
                )
            return old

        return jax.tree.map(choose, learned, fresh, is_leaf=is_part)

    @property
    def collection(self) -> Collection:
        """How the experience for each update is collected: `SingleSteps`, `Rollouts`, `Scenarios` or `Offline`."""
        return SingleSteps()

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The numbers that `update` gives, in an `Update`."""
        return ()

    @property
    def sees_state(self) -> bool:
        """Whether `act` gets the environment's own state, as `obs.state`, to search from. So does a policy in play."""
        return False

    @property
    def learns_both_sides(self) -> bool:
        """Whether in self-play it can learn from every move, given a negative discount where the turn passes.

        If not, it takes one seat, and its own policy takes the other.
        """
        return False

    @property
    def is_passive(self) -> bool:
        """Whether it learns the utilities of its own fixed policy, whose `policy` then ignores the state."""
        return False

    @property
    def is_off_policy(self) -> bool:
        """Whether it can learn from actions that it did not choose, as `jaxrl.learn` needs."""
        return False

    @property
    def has_memory(self) -> bool:
        return type(self).initial_memory is not Agent.initial_memory

    @property
    def estimates_utility(self) -> bool:
        return type(self).utility is not Agent.utility

    @property
    def class_name(self) -> str:
        """For messages."""
        return type(self).__name__


def sample_decision(returned: Array | Distribution | Decision, key: Array) -> Decision:
    """What a policy returned, with an action in place of any distribution."""
    decision = Decision.of(returned)
    return dataclasses.replace(decision, action=checked_sample(decision.action, key))


def policy_table(agent: Agent[State], learned: State, env: Environment) -> Array:
    """A policy with no memory, over discrete states: actions, [state], or their probabilities, [state, action]."""
    return jax.vmap(lambda obs: as_table_row(Decision.of(agent.policy(learned, obs)).action))(state_observations(env))
