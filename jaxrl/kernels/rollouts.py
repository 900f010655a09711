"""Several copies of a process, advanced together under the same parameters. `fused` has a kernel for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.parts import replaceable

RolloutStep = Callable[[Any, Any, Array], tuple[Any, Any]]


@replaceable
def rollout(step: RolloutStep, params: Any, states: Any, length: int) -> tuple[Any, Any]:
    """Repeat `state, record = step(params, state, place)` for each of `states`, [copy, ...].

    `place` numbers the calls, as time · copies + copy. Gives the last states, and the records, [time, copy, ...].
    """
    places = jnp.arange(length * len(jax.tree.leaves(states)[0]), dtype=jnp.int32).reshape(length, -1)
    return lax.scan(jax.vmap(lambda state, place: step(params, state, place)), states, places)
