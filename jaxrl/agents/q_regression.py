"""What the deep agents that fit Q to targets have in common."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core.experience import Observation


class Sample(NamedTuple):
    """Q(obs, action) is to move towards `target`."""

    obs: Observation
    action: Array
    target: Array


def squared_error(value: Array, sample: Sample) -> tuple[Array, dict[str, Array]]:
    """½ (Q(s, a) − target)², and Q(s, a) as a metric."""
    return (value - sample.target) ** 2 / 2, {"mean_q": value}


def reported_if(is_warm: Array, metrics: dict[str, Array]) -> dict[str, Array]:
    """NaN is no value: during the warm-up there was no gradient step to report on."""
    return {name: jnp.where(is_warm, value, jnp.nan) for name, value in metrics.items()}
