"""Several copies of a process, advanced together under the same parameters. `gpu` has a kernel for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.parts import replaceable

# From (params, state, call number) to (next state, record).
RolloutStep = Callable[[Any, Any, Array], tuple[Any, Any]]


@replaceable
def rollout(step: RolloutStep, params: Any, states: Any, length: int) -> tuple[Any, Any]:
    """Repeat `state, record = step(params, state, call_number)` `length` times for each of `states`, [copy, ...].

    `call_number` is time · copies + copy. Gives the last states, and the records, [time, copy, ...].
    """
    copies = len(jax.tree.leaves(states)[0])
    call_numbers = jnp.arange(length * copies, dtype=jnp.int32).reshape(length, -1)
    return lax.scan(jax.vmap(lambda state, call_number: step(params, state, call_number)), states, call_numbers)
