"""What the engine asks of an environment and of an agent. Both are written for one run, with no batch axis."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.errors import InputError
from jaxrl.core.spaces import Space
from jaxrl.core.structs import struct


@struct
class Outcome:
    """The result of one action. It unpacks as (state, reward, terminated), and such a tuple will do in its place.

    Attributes:
        score: what counts towards the reported return, if that is not `reward`.
        duration: the time that the action took, for the discount and the time limit, if that is not 1.
    """

    state: Any
    reward: Array
    terminated: Array
    score: Array | None = None
    duration: Array | None = None

    @classmethod
    def of(cls, given: Any) -> "Outcome":
        if isinstance(given, Outcome):
            return given
        if not (isinstance(given, tuple | list) and len(given) == 3):
            raise InputError("step() must return three things: the state, the reward and whether the task has ended.")
        return cls(*given)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.state, self.reward, self.terminated))

    @property
    def scored(self) -> Array:
        return self.reward if self.score is None else self.score

    def weight(self, discount: Any) -> Array:
        """The weight of the successor's utility."""
        return jnp.where(self.terminated, 0.0, discount if self.duration is None else discount**self.duration)


class Transition(NamedTuple):
    """One step of experience.

    Attributes:
        next_obs: the true successor, also when the episode ended here.
        discount: the weight of the successor's utility: 0 on termination, and not on truncation.
        terminated: the task ended.
        truncated: the time limit cut the episode short.
    """

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    discount: Array
    terminated: Array
    truncated: Array

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


@struct
class Buffer:
    """Marks a large part of an agent's state, such as a replay buffer, that its policy does not need.

    Results drop it unless asked not to. The engine never copies it, so repeating an update must write the same there.
    """

    data: Any


@struct
class TrainingOnly:
    """Marks a part of an agent's state that serves only its learning, such as an optimiser's. Results drop it too."""

    data: Any


def is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)


def emptied(tree: Any, marks: tuple[type, ...] = (Buffer, TrainingOnly)) -> Any:
    """`tree` with nothing in the parts that bear these marks."""

    def is_marked(node: Any) -> bool:
        return isinstance(node, marks)

    return jax.tree.map(lambda node: type(node)(None) if is_marked(node) else node, tree, is_leaf=is_marked)


class Environment(Protocol):
    """A frozen pytree whose fields are its parameters. The engine applies the time limit and resets.

    A finite one also has `mdp()`, an exact model whose states are its observations.
    """

    @property
    def discount(self) -> float: ...

    @property
    def time_limit(self) -> int: ...

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...

    def reset(self, key: Array) -> Any:
        """A first state: any pytree of arrays."""

    def step(self, key: Array, state: Any, action: Array) -> Outcome: ...

    def observe(self, state: Any) -> Array: ...


class Agent(Protocol):
    """A frozen pytree of hyperparameters. What it learns is a separate state.

    It may also have:
        collects: (steps, environments) per update. `update` then gets transitions with these leading axes.
        trial(state, index): a state and a key for one of those environments. Each then plays one fresh episode
            in every update, acting on its own state, with all the environment's random numbers from its key.
        counted(state, ended): which of the episodes that have just ended count towards its returns.
        utility(state, obs): its estimate of U, for the RMS error.
        prepare(env): a copy fitted to the environment, made once per configuration before any run.
        passive: true if it learns the utilities of its own fixed policy, whose `policy` then ignores the state.
        offline: true if it needs no experience from the engine. Each step is then one `update`, given None.
        measures(state): numbers by name, to be recorded as curves.
        off_policy: true if it can learn from actions that it did not choose.
    """

    def init(self, key: Array, env: Any) -> Any:
        """The state before any experience: any pytree of arrays."""

    def act(self, key: Array, state: Any, obs: Array) -> Array:
        """The action to take while learning."""

    def update(self, key: Array, state: Any, step: Transition) -> Any: ...

    def policy(self, state: Any, obs: Array) -> Any:
        """What has been learned, without exploration: an action, or a distribution over actions."""


def is_finite(env: Any) -> bool:
    return hasattr(env, "mdp")
