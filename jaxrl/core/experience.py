"""What passes between an agent and an environment. Everything is for one run, with no batch axis."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core.errors import InputError
from jaxrl.core.structs import struct

State = TypeVar("State")


@struct
class Observation:
    """All that an agent knows when it chooses an action.

    Attributes:
        value: what the environment's `observe` gave: an array, or a dict of them.
        legal: whether each action may be taken, [action]. None if all always may. After termination, all are true.
        memory: what the agent has carried through the episode so far. None if it has no memory.
        state: the environment's own state. `update` never gets it, nor does any agent but one with `sees_state`.
        time_left: before the time limit. It comes with `state`.
    """

    value: Any
    legal: Array | None = None
    memory: Any = None
    state: Any = None
    time_left: Array | None = None


@struct
class Decision:
    """What `act` or `policy` returns, if it has more to give than the action.

    Attributes:
        action: from `policy`, this may be a distribution.
        memory: becomes the next observation's `memory`.
        extras: any pytree of arrays, which `update` finds in `step.extras`.
    """

    action: Any
    memory: Any = None
    extras: Any = None

    @classmethod
    def of(cls, returned: Any) -> "Decision":
        return returned if isinstance(returned, Decision) else cls(returned)


@struct
class Outcome:
    """The result of one action. It unpacks as (state, reward, terminated), and such a tuple will do in its place.

    Attributes:
        score: what counts towards the reported return, if that is not `reward`.
        duration: the time that the action took, for the discount and the time limit, if that is not 1.
        metrics: a number for each of the environment's `metrics`, by name.
        passes_turn: in self-play, whether the other player moves next.
    """

    state: Any
    reward: Array
    terminated: Array
    score: Array | None = None
    duration: Array | None = None
    metrics: Mapping[str, ArrayLike] | None = None
    passes_turn: Array | None = None

    @classmethod
    def of(cls, returned: Any) -> "Outcome":
        if isinstance(returned, Outcome):
            return returned
        if not (isinstance(returned, tuple | list) and len(returned) == 3):
            raise InputError("step() must return three things: the state, the reward and whether the task has ended.")
        return cls(*returned)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.state, self.reward, self.terminated))

    @property
    def score_or_reward(self) -> Array:
        return self.reward if self.score is None else self.score

    def successor_weight(self, discount: ArrayLike) -> Array:
        """γ to the power of the duration, or 0 on termination. It is negative if the successor is the opponent's."""
        weight = jnp.where(self.terminated, 0.0, discount if self.duration is None else discount**self.duration)
        return weight if self.passes_turn is None else jnp.where(self.passes_turn, -weight, weight)


class Transition(NamedTuple):
    """One step of experience.

    Attributes:
        obs: an `Observation`. A simple four-method agent gets only its `value`, here and in `next_obs`.
        next_obs: the true successor, also when the episode ended here.
        discount: the weight of the successor's utility: 0 on termination, and not on truncation.
        terminated: the task ended.
        truncated: the time limit cut the episode short.
        extras: those of the `Decision` that chose the action.
    """

    obs: Any
    action: Array
    reward: Array
    next_obs: Any
    discount: Array
    terminated: Array
    truncated: Array
    extras: Any = None

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


@struct
class Update(Generic[State]):
    """What `update` returns, if the agent declares `metrics`: the new state, and a number for each by name."""

    state: State
    metrics: Mapping[str, ArrayLike]

    @classmethod
    def of(cls, returned: Any) -> "Update[Any]":
        return returned if isinstance(returned, Update) else cls(returned, {})
