"""What a run adds up between two reports: its episodes' returns, and the metrics of its agent and environment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import Array

from jaxrl.core.metrics import EPISODES, ONLINE_RETURN, Accumulator, Metric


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
        updated = {metric.name: self.metrics[metric.name].record(metric, values[metric.name]) for metric in metrics}
        return self._replace(metrics=self.metrics | updated)

    def report(self, metrics: Sequence[Metric]) -> tuple[dict[str, Array], "Tally"]:
        """The value of each curve, and the tally with which to go on."""
        values = {ONLINE_RETURN.name: self.returns.mean, EPISODES.name: self.episodes}
        next_tally = Tally.empty(metrics)
        for metric in metrics:
            accumulator = self.metrics[metric.name]
            values[metric.name] = accumulator.value(metric)
            if metric.over_steps == "last":
                next_tally.metrics[metric.name] = accumulator
        return values, next_tally
