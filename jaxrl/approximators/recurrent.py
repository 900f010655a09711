"""A network with memory, and what lets one agent use either such a network or any other function.

An agent's memory is a dict with a `Memory` for each of its functions, by name, or None if they have none.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.approximators.networks import NetworkFunction, layer_norm_field
from jaxrl.approximators.protocols import Approximator, Function
from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.experience import Decision, Observation
from jaxrl.core.spaces import Space
from jaxrl.core.structs import struct


class Memory(NamedTuple):
    hidden: Array  # [width]
    is_first: Array  # whether the episode has just begun


@struct
class WithMemory:
    """What a recurrent function takes in place of an observation's value.

    A batch is `times` steps of some sequences, in order of time and then of sequence. Gradients pass along them.
    """

    value: Any
    memory: Memory
    times: int = fields.static(1)


@struct
class GRU:
    """A dense layer over all of an observation's entries, and a gated recurrent unit. `ppo` and `pqn` take it."""

    width: int = fields.whole(64, "Units in the dense layer, and in the memory.", 1, 8192, static=True)
    unroll: int = fields.whole(
        32, "Steps through which a gradient passes, or the rollout if that is shorter.", 1, static=True
    )
    layer_norm: bool | None = layer_norm_field()

    def __call__(self, outputs: int) -> Any:
        """The Linen module."""
        from jaxrl.approximators.modules import RecurrentModule

        return RecurrentModule(self.width, outputs, bool(self.layer_norm))

    def init(self, key: Array, space: Space, outputs: int) -> "RecurrentFunction":
        batch = jax.tree.map(lambda leaf: leaf[None], (space.encode(space.example), self.first_memory()))  # type: ignore[arg-type]
        observations, (hidden, is_first) = batch
        weights = self(outputs).init(key, observations, hidden, is_first, 1)["params"]
        return RecurrentFunction(weights, Recurrence(self, outputs), space)

    def first_memory(self) -> Memory:
        return Memory(jnp.zeros(self.width), jnp.ones((), bool))


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The `apply` of a `GRU`. It gives the outputs and the next hidden states."""

    network: GRU
    outputs: int

    def __call__(self, weights: Any, inputs: WithMemory) -> Any:
        return self.network(self.outputs).apply({"params": weights}, inputs.value, *inputs.memory, inputs.times)


@struct
class RecurrentFunction(NetworkFunction):
    def on_batch(self, observations: Any) -> Array:
        outputs, _ = self._outputs_and_hidden(observations)
        return outputs

    def next_memory(self, obs: WithMemory) -> Memory:
        _, hidden = self._outputs_and_hidden(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], obs))
        return Memory(hidden[0], jnp.zeros((), bool))

    def _outputs_and_hidden(self, observations: Any) -> tuple[Array, Array]:
        if not isinstance(observations, WithMemory):
            raise InputError("approximator=gru needs an agent that carries a memory: ppo or pqn.")
        encoded = jax.vmap(self.space.encode)(observations.value)
        outputs, hidden = self.apply(self.weights, dataclasses.replace(observations, value=encoded))
        return outputs, hidden


def is_recurrent(approximator: Approximator) -> bool:
    return isinstance(approximator, GRU)


def sequence_length(approximator: Approximator, rollout: int) -> int:
    """The consecutive steps that have to stay together in a minibatch."""
    if not isinstance(approximator, GRU):
        return 1
    length = min(approximator.unroll, rollout)
    if rollout % length:
        raise InputError(f"unroll must divide rollout, {rollout}, and {length} does not.")
    return length


def first_memories(approximator: Approximator, *names: str) -> dict[str, Memory] | None:
    return {name: approximator.first_memory() for name in names} if isinstance(approximator, GRU) else None


def input_of(name: str, obs: Observation, times: int = 1) -> Observation:
    """With the value that the function of this name takes. For a batch, `times` is as in `WithMemory`."""
    if obs.memory is None:
        return obs
    return dataclasses.replace(obs, value=WithMemory(obs.value, obs.memory[name], times))


def remembering(action: Any, functions: Mapping[str, Function], obs: Observation) -> Any:
    """The action or distribution, in a `Decision` with the functions' next memories if they have any."""
    memories = {
        name: function.next_memory(input_of(name, obs).value)
        for name, function in functions.items()
        if isinstance(function, RecurrentFunction)
    }
    return Decision(action, memories) if memories else action
