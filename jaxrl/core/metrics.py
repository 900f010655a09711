"""Declaring the numbers that a study records as curves, and adding them up."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core import fields
from jaxrl.core.errors import InputError
from jaxrl.core.sums import CompensatedSum


def _require_one_of(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise fields.refusal(name, f"one of {choices}", value)


@dataclasses.dataclass(frozen=True)
class Metric:
    """A number that is recorded for each run at each report, as the variable `name` of `study.data`.

    Attributes:
        better: its good direction, if it has one, which it has as an objective too. In a median, a diverged run counts
            as the worst there could be.
        over_steps: the mean or the sum of the values since the last report, or the last so far. A NaN is no value.
        over_seeds: how plots sum up the runs: a mean with its 95% band, or a median with the quartiles.
        bounds: the least and the most that it can be, to which bands are held.
    """

    name: str
    better: Literal["higher", "lower"] | None = None
    over_steps: Literal["mean", "sum", "last"] = "mean"
    over_seeds: Literal["mean", "median"] = "mean"
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise InputError(f"A metric's name must be text, not {self.name!r}.")
        _require_one_of("better", self.better, (None, "higher", "lower"))
        _require_one_of("over_steps", self.over_steps, ("mean", "sum", "last"))
        _require_one_of("over_seeds", self.over_seeds, ("mean", "median"))

    @property
    def worst(self) -> float:
        """NaN if it has no direction."""
        return {"higher": -math.inf, "lower": math.inf, None: math.nan}[self.better]


ONLINE_RETURN = Metric("online_return", better="higher")
EVALUATION_RETURN = Metric("evaluation_return", better="higher", over_steps="last")
EPISODES = Metric("episodes", over_steps="sum", bounds=(0, math.inf))
EPISODE_LENGTH = Metric("episode_length", bounds=(1, math.inf))
POLICY_LOSS = Metric("policy_loss", better="lower", over_steps="last", over_seeds="median", bounds=(0, math.inf))
RMS_ERROR = Metric("rms_error", better="lower", over_steps="last", over_seeds="median", bounds=(0, math.inf))

EXPLOITABILITY = Metric("exploitability", better="lower", over_steps="last", over_seeds="median", bounds=(0, math.inf))

# The table has a column for the last value of each of these.
MODEL_SCORES = POLICY_LOSS, RMS_ERROR
EXACT_SCORES = *MODEL_SCORES, EXPLOITABILITY
ENGINE_METRICS = ONLINE_RETURN, EVALUATION_RETURN, EPISODES, EPISODE_LENGTH, *EXACT_SCORES

# These have one value for a run, and no curve: all the reward earned while learning, per step, and the share of the
# final evaluation's episodes that the time limit cut short.
REWARD_RATE = Metric("reward_rate", better="higher")
TRUNCATED_EPISODES = Metric("truncated_episodes", bounds=(0, 1))


def checked_values(declared: Sequence[Metric], values: Mapping[str, ArrayLike], method: str) -> dict[str, Array]:
    """What `method` gave for the declared metrics, as floats."""
    names = [metric.name for metric in declared]
    if set(values) != set(names):
        raise InputError(
            f"{method} gave the metrics {sorted(values)}, but its class declares {sorted(names)}. "
            'Declare each one, as in metrics = (jaxrl.Metric("loss"),), and give each one every time.'
        )
    for name in names:
        if jnp.shape(values[name]) != ():
            raise InputError(f"{method} must give one number for each metric, and does not for {name!r}.")
    return {name: jnp.asarray(values[name], float) for name in names}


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

    def record(self, metric: Metric, values: Array) -> "Accumulator":
        """Take in one value of a metric, or those of a rollout, [time, environment]."""
        has_value = ~jnp.isnan(values)
        if metric.over_steps != "last":
            running_sum, number = self.add(values, has_value)
            # An infinite value leaves a compensation of NaN, which would turn the next total from infinite to NaN.
            compensation = jnp.where(jnp.isfinite(running_sum.total), running_sum.compensation, 0)
            return Accumulator(running_sum._replace(compensation=compensation), number)
        if values.ndim:
            # Of a rollout, the mean over the environments at the last time that has any value.
            last_time = len(values) - 1 - jnp.argmax(has_value.any(axis=1)[::-1])
            values = values[last_time]
            has_value = has_value[last_time]
        latest = Accumulator.empty().add(values, has_value)
        return optax.tree.where(latest.number > 0, latest, self)

    def value(self, metric: Metric) -> Array:
        return self.sum.total if metric.over_steps == "sum" else self.mean
