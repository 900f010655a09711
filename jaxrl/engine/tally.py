"""What a run adds up between two reports: its episodes' returns, and the metrics of its agent and environment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.core.metrics import EPISODES, ONLINE_RETURN, Metric
from jaxrl.core.sums import CompensatedSum


class Accumulator(NamedTuple):
    """The sum of some values, and how many they were."""

    sum: CompensatedSum
    number: Array

    @classmethod
    def empty(cls) -> "Accumulator":
        return cls(CompensatedSum.zero(), jnp.zeros((), jnp.int32))

    def add(self, values: Array, where: Array) -> "Accumulator":
        total = jnp.sum(jnp.where(where, values, 0))
        return Accumulator(self.sum.add(total), self.number + jnp.sum(where, dtype=jnp.int32))

    @property
    def mean(self) -> Array:
        """NaN if there were no values."""
        # Dividing by 0 would make gradients NaN, even on the side that is not chosen.
        return jnp.where(self.number > 0, self.sum.total / jnp.maximum(self.number, 1), jnp.nan)


class Tally(NamedTuple):
    returns: Accumulator
    metrics: dict[str, Accumulator]

    @classmethod
    def empty(cls, metrics: Sequence[Metric]) -> "Tally":
        return cls(Accumulator.empty(), {metric.name: Accumulator.empty() for metric in metrics})

    @property
    def episodes(self) -> Array:
        return self.returns.number

    def add_episodes(self, scores: Array, ended: Array) -> "Tally":
        return self._replace(returns=self.returns.add(scores, ended))

    def add_metrics(self, metrics: Sequence[Metric], values: Mapping[str, Array]) -> "Tally":
        """Each value is one number, or those of a rollout, [time, environment]."""
        updated = {
            metric.name: _accumulate(metric, self.metrics[metric.name], values[metric.name]) for metric in metrics
        }
        return self._replace(metrics=self.metrics | updated)

    def report(self, metrics: Sequence[Metric]) -> tuple[dict[str, Array], "Tally"]:
        """The value of each curve, and the tally with which to go on."""
        values = {ONLINE_RETURN.name: self.returns.mean, EPISODES.name: self.episodes}
        next_tally = Tally.empty(metrics)
        for metric in metrics:
            accumulator = self.metrics[metric.name]
            values[metric.name] = accumulator.sum.total if metric.over_steps == "sum" else accumulator.mean
            if metric.over_steps == "last":
                next_tally.metrics[metric.name] = accumulator
        return values, next_tally


def _accumulate(metric: Metric, accumulator: Accumulator, values: Array) -> Accumulator:
    has_value = ~jnp.isnan(values)
    if metric.over_steps != "last":
        return accumulator.add(values, has_value)
    if values.ndim:
        # Of a rollout, the mean over the environments at the last time that has any value.
        last_time = len(values) - 1 - jnp.argmax(has_value.any(axis=1)[::-1])
        values = values[last_time]
        has_value = has_value[last_time]
    latest = Accumulator.empty().add(values, has_value)
    return optax.tree.where(latest.number > 0, latest, accumulator)
