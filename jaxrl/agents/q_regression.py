"""What the deep agents that fit Q to targets have in common."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core.experience import Observation
from jaxrl.rules.scales import RewardUnit


class Sample(NamedTuple):
    """Q(obs, action) is to move towards `target`."""

    obs: Observation
    action: Array
    target: Array


def squared_error(value: Array, sample: Sample) -> tuple[Array, dict[str, Array]]:
    """½ (Q(s, a) − target)², and Q(s, a) as a metric."""
    return (value - sample.target) ** 2 / 2, {"mean_q": value}


def in_own_units(metrics: dict[str, Array], unit: RewardUnit, loss_is_squared: bool = True) -> dict[str, Array]:
    """`loss` and `mean_q`, from the network's units to the environment's."""
    return {
        "loss": metrics["loss"] * (unit.size**2 if loss_is_squared else unit.size),
        "mean_q": metrics["mean_q"] * unit.size,
    }


def reported_if(is_warm: Array, metrics: dict[str, Array]) -> dict[str, Array]:
    """NaN is no value: during the warm-up there was no gradient step to report on."""
    return {name: jnp.where(is_warm, value, jnp.nan) for name, value in metrics.items()}


def quantile_loss(quantiles: Array, targets: Array) -> Array:
    """The mean of u (τᵢ − [u < 0]) over all pairs, where u is a target less the i-th of N estimates.

    It is least when that estimate is the targets' quantile at τᵢ = (i + ½) / N.
    """
    levels = (jnp.arange(len(quantiles)) + 0.5) / len(quantiles)
    errors = targets[None, :] - quantiles[:, None]
    return jnp.mean(errors * (levels[:, None] - jnp.where(errors < 0, 1.0, 0.0)))
