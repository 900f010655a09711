"""Rates that change with a count. Wherever a schedule is allowed, a number is a constant one."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.core import fields
from jaxrl.core.structs import struct

_LARGEST_COUNT = 2**31 - 1


class Schedule(Protocol):
    def at(self, count: Array) -> Array:
        """The rate on the `count`-th use, from 1."""


Rate = float | Schedule


@struct
class Harmonic:
    """α(n) = initial · h / (h − 1 + n). The book's 60 / (59 + n) has h = 60, and h = 1 takes the sample mean."""

    halving: float = fields.real(60.0, "h, the uses after which the rate has halved.", 1)
    initial: float = fields.real(1.0, "The rate at first use.", 0, 1)

    def at(self, count: Array) -> Array:
        return self.initial * self.halving / (self.halving - 1 + count)


@struct
class Ramp:
    """A straight line from `initial` to `final`, and level after that."""

    initial: float = fields.real(1.0, "The rate at first use.", 0, 1)
    final: float = fields.real(0.0, "The rate once the ramp has ended.", 0, 1)
    duration: float = fields.real(10_000.0, "The uses that the ramp takes.", 1)

    def at(self, count: Array) -> Array:
        remaining = jnp.maximum(1 - (count - 1) / self.duration, 0)
        return self.final + (self.initial - self.final) * remaining


@struct
class OptaxSchedule:
    """Any function of a count that starts at 0, as Optax's schedules are."""

    function: Callable[[Array], ArrayLike] = fields.data(static=True)

    def at(self, count: Array) -> Array:
        return jnp.asarray(self.function(count - 1))


NAMES = {"harmonic": Harmonic, "ramp": Ramp}


@dataclasses.dataclass(frozen=True)
class _Rates(fields.Part):
    """Numbers, schedules by name or as objects, and Optax's schedules."""

    def accept(self, name: str, value: Any) -> Any:
        is_function = callable(value) and not isinstance(value, type)
        return OptaxSchedule(value) if is_function else super().accept(name, value)


def rate(default: Rate, meaning: str, high: float = math.inf) -> Any:
    """Declare a field that is a number or a schedule. Read it with `value_at`."""
    return fields.field(default, meaning, _Rates(NAMES, "at", fields.Number(0, high)))


def is_scheduled(rate: Rate) -> bool:
    return not isinstance(rate, numbers.Real | np.ndarray | Array)


def value_at(rate: Any, count: ArrayLike | None) -> Array:
    """The rate on its `count`-th use, from 1."""
    return rate.at(count) if is_scheduled(rate) else rate


def saturating_increment(count: Array, by: ArrayLike = 1) -> Array:
    """A count that stops at 2³¹ − 1 rather than wrapping, so schedules stay monotone."""
    return jnp.minimum(count, _LARGEST_COUNT - by) + by
