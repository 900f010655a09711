"""Experience replay: a ring of recent transitions, written in place."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxrl.core import fields
from jaxrl.core.protocols import Buffer, Transition
from jaxrl.core.spaces import Discrete, Space
from jaxrl.core.structs import struct
from jaxrl.rules import sampling, trees

# float32 holds the whole numbers up to this one exactly.
_MOST_EXACT = 2**24


def _split(numbers: Array) -> Array:
    """The upper and the lower 16 bits, on a new last axis."""
    return jnp.stack([numbers >> 16, numbers & 0xFFFF], axis=-1)


def _joined(halves: Array) -> Array:
    return halves[..., 0] << 16 | halves[..., 1]


@struct
class Replay:
    """Each transition is one row of numbers, so that a sample is one gather. `rows` is [time, environment, entry]."""

    rows: Buffer
    written: Array  # the time at which the next go
    filled: Array  # the times that hold data
    spaces: tuple[Space, Space] = fields.static()

    @classmethod
    def empty(cls, observations: Space, actions: Space, times: int, environments: int) -> "Replay":
        zero = jnp.zeros((), jnp.int32)
        blank = cls(Buffer(None), zero, zero, (observations, actions))
        return dataclasses.replace(
            blank, rows=Buffer(jnp.zeros((times, environments, len(ravel_pytree(blank._example)[0]))))
        )

    @property
    def _example(self) -> Transition:
        obs, action, number, flag = *(space.example for space in self.spaces), jnp.zeros(()), jnp.zeros((), bool)
        return self._converted(_split, Transition(obs, action, number, obs, number, flag, flag))

    def _converted(self, convert: Callable[[Array], Array], steps: Transition) -> Transition:
        """With `convert` applied to the whole numbers that may be too large for a float."""
        observations, actions = (isinstance(space, Discrete) and space.size > _MOST_EXACT for space in self.spaces)
        if observations:
            steps = steps._replace(obs=convert(steps.obs), next_obs=convert(steps.next_obs))
        if actions:
            steps = steps._replace(action=convert(steps.action))
        return steps

    def added(self, steps: Transition) -> "Replay":
        """`steps` is [time, environment], of no more times than the ring holds."""
        rows = self.rows.data
        new = jax.vmap(jax.vmap(lambda step: ravel_pytree(step)[0]))(self._converted(_split, steps)).astype(rows.dtype)
        places = (self.written + jnp.arange(len(new), dtype=jnp.int32)) % len(rows)
        rows = rows.at[places].set(new, unique_indices=True, mode="promise_in_bounds")
        return Replay(
            Buffer(rows),
            (self.written + len(new)) % len(rows),
            jnp.minimum(self.filled + len(new), len(rows)),
            self.spaces,
        )

    def sample(self, key: Array, count: int, lookahead: int = 1) -> Transition:
        """`count` uniformly drawn transitions, each extended by up to `lookahead` − 1 that followed in its episode."""
        times, environments, _ = self.rows.data.shape
        ago, environment = jnp.divmod(sampling.below(key, count, self.filled * environments), environments)
        unravel: Any = jax.vmap(ravel_pytree(self._example)[1])

        def later_by(offset: int) -> Transition:
            rows = self.rows.data.at[(self.written - 1 - ago + offset) % times, environment]
            # Without the barrier, a GPU fetches the rows again for each use.
            return self._converted(_joined, unravel(lax.optimization_barrier(rows.get(mode="promise_in_bounds"))))

        joined = later_by(0)
        for offset in range(1, lookahead):
            step = later_by(offset)
            longer = step._replace(
                obs=joined.obs,
                action=joined.action,
                reward=joined.reward + joined.discount * step.reward,
                discount=joined.discount * step.discount,
            )
            joined = jax.vmap(trees.where)(~joined.ended & (offset <= ago), longer, joined)
        return joined
